// Says what went wrong in the page's words. The gateway's are those of its API and its operators.

const PART = /^messages\[(\d+)\]\.content\[(\d+)\][\w.]*/;
const WORKER_DETAILS = /; |: (?=[A-Z_]+: )/; // addresses and gRPC's statuses follow these

const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Returns `{ text, details }`. `filesByMessage` holds the files of each message that was sent. */
export function explain({ message, code, param }, filesByMessage = []) {
  const [, index, part] = param?.match(PART) ?? [];
  const file = filesByMessage[index]?.[part];
  if (file) return { text: `${file.name}: ${message.replace(PART, "").replace(/^[:,] /, "")}` };
  switch (code) {
    case "invalid_api_key":
      return { text: "The gateway needs a valid API key. Enter it at the top, and send again." };
    case "context_length_exceeded":
      return {
        text:
          "The chat and its answer do not fit in the model's context. " +
          "Lower Detail or Max tokens, send less, or start a new chat.",
        details: message,
      };
    case "request_too_large":
      return {
        text: "The chat's files are more than the gateway takes at once. Send smaller ones.",
        details: message,
      };
    case "unavailable": {
      const [cause] = message.split(WORKER_DETAILS);
      return { text: capitalised(cause), details: cause === message ? "" : message };
    }
    default:
      return { text: capitalised(message.replace(/^max_tokens\b/, "Max tokens")) };
  }
}

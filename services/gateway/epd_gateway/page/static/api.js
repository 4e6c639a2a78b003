// The gateway's HTTP API. Paths are relative, so that the page works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const STORED_KEY = "epd-api-key";
let key = "";
try {
  key = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {
  // Where storage is blocked, the key lasts until the next reload.
}

export const hasKey = () => key !== "";

export function useKey(value) {
  key = value;
  try {
    sessionStorage.setItem(STORED_KEY, key);
  } catch {
    // As above.
  }
}

async function request(path, { headers = {}, ...options }) {
  // A header holds bytes, and fetch refuses a character that is not one.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.Authorization = `Bearer ${bytes}`;
  headers["X-Epd-Page"] = "1"; // shows the origin to be the same, where a proxy hides that
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("The gateway cannot be reached");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.reason ?? `HTTP ${response.status}`;
  throw new ApiError(message, response.status);
}

export async function get(path) {
  return (await request(path, { signal: AbortSignal.timeout(15_000) })).json();
}

/** Yields the chunks of a streamed chat completion, and throws unless it ends whole. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, return_stats: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection broke before the answer ended");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}

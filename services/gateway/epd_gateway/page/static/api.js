// The gateway's HTTP API. Paths are relative, so that the page works behind a proxy's prefix.

import { recall, remember } from "./storage.js";

/** `code` and `param` are those of the gateway's error object. */
class ApiError extends Error {
  constructor(message, { code, param } = {}) {
    super(message);
    Object.assign(this, { code, param });
  }
}

let key = recall("key") ?? "";

export const hasKey = () => key !== "";

export function useKey(value) {
  key = value;
  remember("key", key);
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
  if (body?.error?.message) throw new ApiError(body.error.message, body.error);
  if (body?.reason) throw new ApiError(body.reason, { code: body.status }); // as /health has it
  throw new ApiError(`The request did not reach the gateway (HTTP ${response.status})`);
}

export async function get(path) {
  return (await request(path, { signal: AbortSignal.timeout(15_000) })).json();
}

/** Yields the chunks of a streamed chat completion, and throws unless it ends whole. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, return_stats: true, return_progress: true }),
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
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error);
      yield chunk;
    }
  }
}

// The conversation: sends each turn with those before it, and streams in the answer.

import { streamChat } from "./api.js";
import { preview, restoreDraft, takeDraft } from "./composer.js";
import { byId, duration, element, plural } from "./dom.js";
import { showNoTimeline, showTimeline } from "./timeline.js";

const turns = byId("turns");
let history = [];
let running = null;

function userMessage({ text, pictures, detail }) {
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url, detail } }));
  if (text.trim()) content.push({ type: "text", text });
  return { role: "user", content };
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 48;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("message").focus();
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
  turns.setAttribute("aria-busy", controller !== null);
}

/** A model's thinking. It shows from its first word, and folds away when the answer begins. */
function thinkingBefore(answer) {
  const text = element("p");
  const summary = element("summary", {}, "Thinking");
  const box = element("details", { className: "thinking", open: true }, summary, text);
  return {
    text,
    add(words) {
      if (!box.parentNode) answer.before(box);
      text.append(words);
    },
    fold: () => (box.open = false),
  };
}

async function stream(messages, answer, thinking, signal) {
  const body = { messages, temperature: 0, max_tokens: byId("max-tokens").valueAsNumber || null };
  const started = performance.now();
  const result = {};
  for await (const { id, choices, usage, stats } of streamChat(body, signal)) {
    if (stats) Object.assign(result, { id, usage, stats });
    for (const { delta, finish_reason } of choices) {
      result.lastTokenS = (performance.now() - started) / 1000;
      result.firstTokenS ??= result.lastTokenS;
      result.finishReason = finish_reason;
      if (delta.reasoning_content) following(() => thinking.add(delta.reasoning_content));
      if (delta.content && !answer.hasChildNodes()) thinking.fold();
      if (delta.content) following(() => answer.append(delta.content));
    }
  }
  return result;
}

/** The line under an answer. It selects that request's timeline. */
function receipt(result) {
  const facts = [
    `first token ${duration(result.firstTokenS)}`,
    plural(result.usage.completion_tokens, "token"),
    result.finishReason === "length" && "cut at the token limit",
  ];
  const button = element("button", { type: "button", className: "receipt" });
  button.append(facts.filter(Boolean).join(" · "));
  button.title = "Show this request's timeline";
  button.onclick = () => {
    for (const other of turns.querySelectorAll(".receipt")) other.ariaPressed = "false";
    button.ariaPressed = "true";
    showTimeline(result);
  };
  return button;
}

async function ask(draft) {
  const question = element("div", { className: "question" }, ...draft.pictures.map(preview));
  if (draft.text.trim()) question.append(element("p", {}, draft.text));
  const answer = element("p", { className: "answer pending" });
  const turn = element("article", {}, question, answer);
  const thinking = thinkingBefore(answer);
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;

  const messages = [...history, userMessage(draft)];
  const controller = new AbortController();
  let failed = false;
  let ending;
  let waitedS = 0;
  const clock = setInterval(() => (answer.dataset.waited = `${++waitedS} s `), 1000);
  setRunning(controller);
  try {
    ending = receipt(await stream(messages, answer, thinking, controller.signal));
  } catch (error) {
    failed = !controller.signal.aborted || answer.textContent === "";
    ending = controller.signal.aborted
      ? element("p", { className: "muted" }, "Stopped")
      : element("p", { className: "error", role: "alert" }, error.message);
  }
  clearInterval(clock);
  setRunning(null);
  if (!turn.isConnected) return; // a new chat was started
  answer.classList.remove("pending");
  following(() => turn.append(ending));
  ending.click();
  if (failed) {
    // Left in the history, a bad picture would fail every later turn too.
    turn.classList.add("dropped");
    restoreDraft(draft);
  } else {
    const reply = { role: "assistant", content: answer.textContent };
    if (thinking.text.textContent) reply.reasoning_content = thinking.text.textContent;
    history = [...messages, reply];
  }
}

export function startChat() {
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    const draft = running ? null : await takeDraft();
    if (draft) await ask(draft);
  };
  byId("stop").onclick = () => running?.abort();
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("clear").onclick = () => {
    running?.abort();
    history = [];
    turns.replaceChildren();
    showNoTimeline();
    byId("message").focus();
  };
  showNoTimeline();
}

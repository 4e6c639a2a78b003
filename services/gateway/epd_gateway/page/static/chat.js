// The conversation: sends each turn with those before it, and streams in the answer.

import { streamChat } from "./api.js";
import { discardDraft, restoreDraft, takeDraft } from "./composer.js";
import { byId } from "./dom.js";
import { partOf } from "./files.js";
import { explain } from "./problems.js";
import { forgetFiles, recall, remember } from "./storage.js";
import { showNoTimeline, showTimeline } from "./timeline.js";
import { isKept, TurnView } from "./turn.js";

const log = byId("turns");
let turns = recall("turns") ?? [];
let running = null;

const save = () => remember("turns", turns);

async function userMessage({ text, files, detail }) {
  const content = await Promise.all(files.map((file) => partOf(file, detail)));
  if (text.trim()) content.push({ type: "text", text });
  return { role: "user", content };
}

async function messagesOf(earlier, draft) {
  const messages = [];
  for (const { draft, answer, thought } of earlier) {
    const reply = { role: "assistant", content: answer, reasoning_content: thought || undefined };
    messages.push(await userMessage(draft), reply);
  }
  return [...messages, await userMessage(draft)];
}

const scrollToEnd = () => (log.scrollTop = log.scrollHeight);

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
  change();
  if (atEnd) scrollToEnd();
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("message").focus();
  byId("send").disabled = controller !== null;
  byId("stop").disabled = controller === null;
  log.setAttribute("aria-busy", controller !== null);
}

/** Shows a result's timeline and marks its receipt, or without them shows none. */
function select(result, receipt) {
  for (const each of log.querySelectorAll(".receipt")) each.ariaPressed = each === receipt;
  if (result) showTimeline(result);
  else showNoTimeline();
}

async function stream(messages, turn, view, signal) {
  const body = { messages, temperature: 0, max_tokens: byId("max-tokens").valueAsNumber || null };
  const started = performance.now();
  const result = {};
  for await (const { id, choices, usage, stats, progress } of streamChat(body, signal)) {
    if (progress) following(() => view.showProgress(progress));
    if (stats) Object.assign(result, { id, usage, stats });
    for (const { delta, finish_reason } of choices) {
      result.lastTokenS = (performance.now() - started) / 1000;
      result.firstTokenS ??= result.lastTokenS;
      result.finishReason = finish_reason;
      turn.thought += delta.reasoning_content ?? "";
      turn.answer += delta.content ?? "";
      following(() => view.write(delta.reasoning_content, delta.content));
    }
  }
  return result;
}

function end(turn, view, ending) {
  turn.ending = ending;
  if (!isKept(turn)) restoreDraft(turn.draft); // first, since that takes room from the log
  save();
  following(() => select(ending.result, view.end(select)));
  if (ending.problem || !isKept(turn)) {
    scrollToEnd();
    view.node.lastChild.scrollIntoView({ block: "nearest" }); // on a phone the whole page scrolls
  }
}

async function ask(draft) {
  const earlier = turns.filter(isKept);
  const turn = { draft, thought: "", answer: "" };
  const view = new TurnView(turn);
  turns.push(turn);
  save();
  log.append(view.node);
  scrollToEnd();
  select();

  const controller = new AbortController();
  let ending;
  let waitedS = 0;
  const clock = setInterval(() => view.showWait(++waitedS), 1000);
  setRunning(controller);
  try {
    const messages = await messagesOf(earlier, draft);
    ending = { result: await stream(messages, turn, view, controller.signal) };
  } catch (error) {
    const filesByMessage = [...earlier, turn].flatMap((each) => [each.draft.files, []]);
    const stopped = controller.signal.aborted;
    ending = stopped ? { stopped } : { problem: explain(error, filesByMessage) };
  }
  clearInterval(clock);
  setRunning(null);
  if (turns.includes(turn)) end(turn, view, ending); // or else a new chat was started
}

function startNewChat() {
  running?.abort();
  turns = [];
  save();
  log.replaceChildren();
  discardDraft();
  forgetFiles();
  select();
  byId("message").focus();
}

/** A turn that was running at the reload has been stopped by it. */
function showSavedTurns() {
  select();
  for (const turn of turns) {
    const view = new TurnView(turn);
    log.append(view.node);
    if (turn.ending) select(turn.ending.result, view.end(select));
    else end(turn, view, { stopped: true });
  }
  scrollToEnd();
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
  byId("clear").onclick = startNewChat;
  addEventListener("pagehide", save); // with as much of an answer as has come
  showSavedTurns();
}

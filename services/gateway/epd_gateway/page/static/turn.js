// One question with its answer, on the screen.
//
// A turn is plain data, so that it can be stored: `{ draft, thought, answer, ending }`. Its ending
// is `{ result }`, `{ problem }` or `{ stopped }`, and is missing while the turn runs.

import { count, duration, element, plural, span } from "./dom.js";
import { preview } from "./files.js";

/** Whether later requests include it. A bad file that stayed would fail each of them too. */
export const isKept = ({ answer, ending }) =>
  Boolean(ending?.result || (ending?.stopped && answer));

/** The line under an answer. It selects that request's timeline. */
function receipt(result, select) {
  const facts = [
    `first token ${duration(result.firstTokenS)}`,
    plural(result.usage.completion_tokens, "token"),
    result.finishReason === "length" && "cut at the token limit",
  ];
  const button = element("button", { type: "button", className: "receipt" });
  button.append(facts.filter(Boolean).join(" · "));
  button.title = "Show this request's timeline";
  button.onclick = () => select(result, button);
  return button;
}

function folded(title, text, properties) {
  return element("details", properties, element("summary", {}, title), text);
}

function endingOf(turn, select) {
  const { result, problem } = turn.ending;
  if (result) return receipt(result, select);
  return element(
    "div",
    { className: "ending" },
    problem
      ? element("p", { className: "error", role: "alert" }, problem.text)
      : element("p", { className: "muted" }, "Stopped"),
    problem?.details && folded("Details", element("p", {}, problem.details), { className: "muted" }),
    !isKept(turn) && element("small", { className: "muted" }, "This turn is left out of the chat."),
  );
}

export class TurnView {
  #turn;
  #answer = element("p", { className: "answer pending" });
  #thought = element("p");
  #thinking = folded("Thinking", this.#thought, { className: "thinking", open: true });
  #progress = element("label", { className: "progress" }, element("progress"), span(""));

  constructor(turn) {
    const { files, text } = turn.draft;
    const question = element("div", { className: "question" }, ...files.map(preview));
    if (text.trim()) question.append(element("p", {}, text));
    this.node = element("article", {}, question, this.#answer);
    this.#turn = turn;
    this.write(turn.thought, turn.answer);
  }

  showWait(seconds) {
    this.#answer.dataset.waited = `${seconds} s `;
  }

  /** Tiles that a cache has are left out, as they take no time. */
  showProgress({ units, units_encoded: encoded, units_reused: reused }) {
    const [bar, label] = this.#progress.children;
    const needed = units - reused;
    if (needed === 0) return this.#progress.remove();
    Object.assign(bar, { max: needed, value: encoded });
    label.textContent = `${count(encoded)} of ${plural(needed, "tile")} encoded`;
    if (!this.#progress.parentNode) this.#answer.before(this.#progress);
  }

  /** Thinking shows from its first word, and folds away when the answer begins. */
  write(thought, answer) {
    this.#progress.remove();
    if (thought && !this.#thinking.parentNode) this.#answer.before(this.#thinking);
    if (thought) this.#thought.append(thought);
    if (answer && !this.#answer.hasChildNodes()) this.#thinking.open = false;
    if (answer) this.#answer.append(answer);
  }

  /** Returns the element that shows how it ended. A receipt calls `select` when it is pressed. */
  end(select) {
    this.#progress.remove();
    this.#answer.classList.remove("pending");
    this.node.classList.toggle("dropped", !isKept(this.#turn));
    return this.node.appendChild(endingOf(this.#turn, select));
  }
}

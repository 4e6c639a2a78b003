// The message being written: its text, its settings, and the files dropped, pasted or picked for it.

import { byId, element, span } from "./dom.js";
import { preview, readFile } from "./files.js";
import { forgetFiles, recall, remember } from "./storage.js";

const message = byId("message");
const FIELDS = ["message", "detail", "max-tokens"];
let files = [];
let reading = Promise.resolve();
let chatNumber = 0;

function save() {
  const values = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  remember("composer", { values, files });
}

function attachment(file) {
  const remove = () => {
    setFiles(files.filter((other) => other !== file));
    forgetFiles([file.id]);
    message.focus();
  };
  const button = element("button", { type: "button", onclick: remove }, span("", "×"));
  button.setAttribute("aria-label", `Remove ${file.name}`);
  return element("li", {}, preview(file), button);
}

function setFiles(attached) {
  files = attached;
  byId("attachments").replaceChildren(...files.map(attachment));
  save();
}

function attach(chosen) {
  const chat = chatNumber;
  byId("composer-error").textContent = "";
  for (const each of chosen) {
    reading = reading.then(async () => {
      const file = await readFile(each).catch(() => null);
      if (chat !== chatNumber) {
        if (file) forgetFiles([file.id]);
      } else if (file) {
        setFiles([...files, file]);
      } else {
        byId("composer-error").append(`${each.name} cannot be read, or is too large. `);
      }
    });
  }
  message.focus();
}

function empty() {
  message.value = byId("composer-error").textContent = "";
  setFiles([]);
}

/** For a new chat. Files that are still being read belong to the old one. */
export function discardDraft() {
  chatNumber++;
  empty();
}

/** Empties the composer, and returns what it held, or null. */
export async function takeDraft() {
  await reading;
  if (!message.value.trim() && files.length === 0) return null;
  const draft = { text: message.value, files, detail: byId("detail").value };
  empty();
  return draft;
}

/** Hands back a message that got no answer: always its files, and its text unless more is typed. */
export function restoreDraft(draft) {
  message.value ||= draft.text;
  setFiles([...draft.files, ...files]);
}

const saved = recall("composer");
if (saved) {
  for (const id of FIELDS) byId(id).value = saved.values[id];
  setFiles(saved.files);
}
byId("composer").oninput = save;

byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

// A message that is refused at once comes back, and the rest of one gesture must not send it again.
byId("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
};

addEventListener("paste", (event) => {
  const data = event.clipboardData;
  // Text copied from a word processor comes with a picture of itself.
  const isText = data.types.includes("text/html") && data.getData("text/plain").trim();
  if (data.files.length === 0 || isText) return;
  event.preventDefault();
  attach([...data.files]);
});

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

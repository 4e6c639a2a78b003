// The message being written: its text, and the pictures dropped, pasted or picked for it.

import { byId, element, span } from "./dom.js";

const message = byId("message");
let pictures = [];
let reading = Promise.resolve();

/** A browser cannot show every format that the gateway reads, such as HEIC. The name remains. */
export function preview(picture) {
  const image = element("img", { src: picture.url, alt: "", onerror: () => image.remove() });
  const caption = element("figcaption", { title: picture.name }, picture.name);
  return element("figure", {}, image, caption);
}

function draw() {
  const items = pictures.map((picture) => {
    const remove = () => {
      pictures = pictures.filter((other) => other !== picture);
      draw();
      message.focus();
    };
    const button = element("button", { type: "button", onclick: remove }, span("", "×"));
    button.setAttribute("aria-label", `Remove ${picture.name}`);
    return element("li", {}, preview(picture), button);
  });
  byId("attachments").replaceChildren(...items);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** Files go as they are: the gateway knows a picture by its bytes, and says what is wrong. */
function attach(files) {
  byId("composer-error").textContent = "";
  for (const file of files) {
    reading = reading.then(async () => {
      try {
        const url = await dataUrl(file);
        pictures.push({ name: file.name, url });
        draw();
      } catch {
        byId("composer-error").textContent = `${file.name} cannot be read.`;
      }
    });
  }
  message.focus();
}

/** Empties the composer, and returns what it held, or null. */
export async function takeDraft() {
  await reading;
  if (!message.value.trim() && pictures.length === 0) return null;
  const draft = { text: message.value, pictures, detail: byId("detail").value };
  message.value = byId("composer-error").textContent = "";
  pictures = [];
  draw();
  return draft;
}

/** Hands back a message that got no answer, unless another has been begun. */
export function restoreDraft(draft) {
  if (message.value || pictures.length > 0) return;
  message.value = draft.text;
  pictures = [...draft.pictures];
  draw();
}

byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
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

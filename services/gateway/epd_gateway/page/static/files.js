// An attached file, `{ id, name, type }`: how it is read, shown and sent.

import { element, span } from "./dom.js";
import { contentOf, storeFile } from "./storage.js";

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    // The result is empty where it would be longer than a string can be.
    reader.onload = () => (reader.result ? resolve(reader.result) : reject());
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

export async function readFile(file) {
  return { id: await storeFile(await dataUrl(file)), name: file.name, type: file.type };
}

/** What a browser cannot show, such as a PDF or a HEIC photo, is a card with its extension. */
export function preview({ id, name, type }) {
  const card = span("card", name.match(/\.(\w{1,4})$/)?.[1] ?? "file");
  card.ariaHidden = "true";
  const figure = element("figure", {}, card, element("figcaption", { title: name }, name));
  const isClip = type.startsWith("video/");
  const media = isClip
    ? element("video", { controls: true, muted: true, ariaLabel: name })
    : element("img", { alt: "" });
  media.addEventListener(isClip ? "loadedmetadata" : "load", () => card.replaceWith(media));
  contentOf(id).then((url) => {
    if (url && (isClip || type.startsWith("image/"))) media.src = url;
  });
  return figure;
}

/** A file goes as it is: the gateway knows it by its bytes, and says what is wrong with it. */
export async function partOf({ id, name, type }, detail) {
  const url = await contentOf(id);
  if (!url) {
    throw new Error(`The browser no longer has ${name}. Start a new chat, and attach it again.`);
  }
  if (type.startsWith("image/")) return { type: "image_url", image_url: { url, detail } };
  return { type: "file", file: { filename: name, file_data: url }, detail };
}

// What a tab keeps across a reload.
//
// Small values go to sessionStorage, which ends with the tab. It holds about 5 MB, so the contents
// of files go to IndexedDB. All tabs share that and it outlives them, so any tab deletes old files.

import { byId, setText } from "./dom.js";

const FILES = "files";
const KEEP_FILES_MS = 24 * 3600 * 1000;

const contents = new Map(); // this tab's files by id: each a promise of a data URL, or of nothing
const unsaved = new Set();

function noteSaved(name, isSaved) {
  unsaved[isSaved ? "delete" : "add"](name);
  const note = "The browser cannot store this chat, so a reload would lose it.";
  setText(byId("storage-note"), unsaved.size ? note : "");
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`epd-${name}`));
  } catch {
    return null; // storage is blocked
  }
}

export function remember(name, value) {
  try {
    sessionStorage.removeItem(`epd-${name}`); // or an older value would stay if this is too large
    sessionStorage.setItem(`epd-${name}`, JSON.stringify(value));
    noteSaved(name, true);
  } catch {
    noteSaved(name, false);
  }
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

/** Runs `work` in one transaction, and returns its request's result once that has committed. */
async function transact(work) {
  database ??= resultOf(
    Object.assign(indexedDB.open("epd"), {
      onupgradeneeded: ({ target }) => target.result.createObjectStore(FILES),
    }),
  );
  const transaction = (await database).transaction(FILES, "readwrite");
  const request = work(transaction.objectStore(FILES));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Stores this tab's files again where another tab has deleted them, and deletes others' old ones. */
export async function syncFiles() {
  const isOld = (id) => Date.now() - parseInt(id) > KEEP_FILES_MS;
  try {
    const stored = await transact((files) => files.getAllKeys());
    for (const id of stored.filter((id) => isOld(id) && !contents.has(id))) {
      await transact((files) => files.delete(id));
    }
    for (const [id, content] of contents) {
      const url = stored.includes(id) ? null : await content;
      if (url) await transact((files) => contents.has(id) && files.put(url, id));
    }
    noteSaved(FILES, true);
  } catch {
    noteSaved(FILES, contents.size === 0);
  }
}

/** Returns the file's id, which begins with the time. */
export async function storeFile(url) {
  const id = `${Date.now()}-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  contents.set(id, Promise.resolve(url));
  await syncFiles();
  return id;
}

/** Promises the file's data URL, or nothing if the browser has lost it. */
export function contentOf(id) {
  if (!contents.has(id)) contents.set(id, transact((files) => files.get(id)).catch(() => null));
  return contents.get(id);
}

export function forgetFiles(ids = [...contents.keys()]) {
  for (const id of ids) contents.delete(id);
  transact((files) => ids.forEach((id) => files.delete(id))).then(syncFiles, syncFiles);
}

document.addEventListener("visibilitychange", () => document.hidden || syncFiles());

// A message's files. Each is stored as files.py's `File`; until the server has it, as {name, upload}; or with a `problem`.

import { Unreachable, address, call, isOnline, model, refresh, topic } from "./server.js";
import { browserStore } from "./store.js";
import { html, newId } from "./views.js";

const RETRY_MS = 1500;
const TRIES = 3; // while the server can be reached
const uploads = new Map();
const lanes = [Promise.resolve(), Promise.resolve()]; // a browser has six connections, and the news needs one

/** Returns a stand-in for the file at once, which is replaced wherever it is stored when the upload ends. */
export function upload(blob, name = blob.name, unread = false) {
  const [key, abort] = [newId(), new AbortController()];
  const ended = lanes.shift().then(async () => {
    const file = await send(blob, name, unread, abort.signal).catch((error) => ({ name, problem: error.message }));
    uploads.delete(key);
    browserStore.rewrite((part) => (part?.upload === key ? file : part));
    refresh();
  });
  lanes.push(ended);
  uploads.set(key, { ended, abort });
  return { name, upload: key };
}

export async function uploadExample(name, unread = false) {
  const response = await fetch(address(`examples/${name}`)).catch(() => Promise.reject(new Unreachable()));
  return upload(await response.blob(), name, unread);
}

async function send(blob, name, unread, signal) {
  if (blob.size > model()?.largest_file.bytes) throw new Error(`${name} ${model().largest_file.refusal}`);
  await blob.slice(0, 1).arrayBuffer().catch(() => Promise.reject(new Error(`${name} cannot be read. Is it a folder?`)));
  for (let failures = 0; failures < TRIES && !signal.aborted; failures += isOnline) {
    try {
      return await call(`files?name=${encodeURIComponent(name)}&unread=${unread}`, blob, signal);
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
    }
    await new Promise((resume) => setTimeout(resume, signal.aborted ? 0 : RETRY_MS));
  }
  throw new Error(`${name} was cut off on its way to the server. Attach it again.`);
}

export const isUploading = (file) => uploads.has(file.upload);
export const uploaded = (files) => Promise.all(files.map((file) => uploads.get(file.upload)?.ended));
export const abandon = (file) => uploads.get(file.upload)?.abort.abort();

/** Why the model cannot be given this file, or "". */
export function problemWith(file) {
  if (isUploading(file)) return "";
  const isMissing = !file.id || topic(`file/${file.id}`) === false;
  return file.problem ?? (isMissing ? `${file.name} is no longer on the server. Attach it again.` : "");
}

export const urlOf = ({ id, name }) => address(`files/${id}/${encodeURIComponent(name)}`);
export const thumbnailOf = ({ id }, page = 1) => address(`thumbnails/${id}?page=${page}`);

export function download(file) {
  Object.assign(document.createElement("a"), { href: urlOf(file), download: file.name }).click();
}

/** A long name loses its middle, since names often differ only at the end. */
export function nameOf({ name }) {
  const letters = [...name];
  return html`<span class="name" title="${name}"><span>${letters.slice(0, -12)}</span><span>${letters.slice(-12)}</span></span>`;
}

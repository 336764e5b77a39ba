// This browser's conversations, and all that can be done to one. Nothing here draws.
//
//   chat/ID    {id, title, changed, turns: [{text, files, reply}], pending, system, speak, think, format, numbers}
//   draft/ID   {text, files, editing: {turn, aside}}; `aside` is what the box held before the edit
//
// A reply is turns.py's `Answer` with an id; it has `facts` once it has ended. A message waits in `pending`
// until the engine accepts it, so a refusal changes no turn.

import { Numbers } from "../browser/controls.js";
import { problemWith, uploaded } from "../browser/files.js";
import { askers } from "../browser/formats.js";
import { EMPTY, isEmpty } from "../browser/message_box.js";
import { note } from "../browser/notes.js";
import { call, refresh, topic } from "../browser/server.js";
import { browserStore, tabStore } from "../browser/store.js";
import { newId, onRedraw } from "../browser/views.js";
import { speaker } from "./speaker.js";

const CUT_OFF = "Cut off, because the server restarted or no longer has this reply";
const sentHere = new Set(); // only the tab that asked for a reply plays its speech
export const rendered = new Map(); // a reply's id: {facts, html}, as the server last drew it

const load = (id) => browserStore.get(`chat/${id}`) ?? { id, turns: [] };
const draftOf = (id) => browserStore.get(`draft/${id}`) ?? EMPTY;
const setDraft = (id, draft) => browserStore.set(`draft/${id}`, draft);

export function update(id, changes) {
  browserStore.set(`chat/${id}`, { changed: Date.now(), ...load(id), ...changes });
}

export const current = () => load(tabStore.get("chat"));
export const currentDraft = () => draftOf(current().id);
export const numbers = new Numbers("chat", () => current().numbers, (all) => update(current().id, { numbers: all }));
askers.set("chat", { load: current, save: (changes) => update(current().id, changes) });

const settingsOf = ({ system, speak, think, format, numbers }) => ({ system, speak, think, format, numbers });
export const settings = () => ({ ...settingsOf(current()), numbers: numbers.typed });

/** The turns as they stand on the page. */
export function turnsOf({ turns, pending }) {
  return pending ? [...turns.slice(0, pending.at), pending.turn] : turns;
}

export function openReply(conversation) {
  const reply = turnsOf(conversation).at(-1)?.reply;
  return reply && !reply.facts ? reply : null;
}

export function titleOf(conversation) {
  const { text, files } = turnsOf(conversation)[0] ?? draftOf(conversation.id);
  return conversation.title || text.trim().slice(0, 80) || files[0]?.name || "New chat";
}

const isBlank = (conversation) => !turnsOf(conversation).length && isEmpty(draftOf(conversation.id));
export const listed = () => browserStore.all("chat/").filter((one) => !isBlank(one)).sort((a, b) => b.changed - a.changed);

function erase(id) {
  for (const kind of ["chat", "draft"]) browserStore.set(`${kind}/${id}`, undefined);
}

export function open(id) {
  if (id !== current().id && isBlank(current())) erase(current().id);
  update(id, {});
  for (const store of [tabStore, browserStore]) store.set("chat", id);
  note("chat");
}

export function add(conversation) {
  const id = newId();
  update(id, { ...conversation, id });
  return id;
}

/** The settings and what is in the box come along. */
export function startNew() {
  const { id } = current();
  const [fresh, { editing, ...draft }] = [add(settingsOf(current())), draftOf(id)];
  setDraft(fresh, editing?.aside ?? draft);
  if (!editing) setDraft(id, EMPTY);
  open(fresh);
}

// What Clear, Delete and Undo took away stays in this tab until the next message, and can be brought back.

export const removals = () => tabStore.get("removals") ?? [];
export const forgetRemovals = () => tabStore.set("removals", undefined);

export function remove(id, title) {
  const [conversation, wasOpen] = [load(id), id === current().id];
  const words = titleOf(conversation);
  stop(id);
  if (wasOpen) startNew();
  tabStore.set("removals", [...removals(), { title, words, wasOpen, conversation: load(id), draft: draftOf(id) }]);
  erase(id);
}

export function undo() {
  const [conversation, draft] = [current(), currentDraft()];
  const { id, turns } = conversation;
  update(id, { turns: turns.slice(0, -1) });
  if (draft.editing?.turn === turns.length - 1) setDraft(id, joined(draft, draft.editing.aside));
  else putBack(id, turns.at(-1));
  const words = "The last message is back in the box.";
  tabStore.set("removals", [...removals(), { title: "Undone", words, conversation, draft, left: draftOf(id) }]);
}

export function bringBack() {
  const { conversation, draft, left, wasOpen } = removals().at(-1);
  tabStore.set("removals", removals().slice(0, -1));
  const { id, turns } = conversation;
  const isUntouched = !left || JSON.stringify(left) === JSON.stringify(draftOf(id));
  update(id, left ? { turns } : conversation);
  if (isUntouched) setDraft(id, draft);
  if (!wasOpen) return;
  if (!turnsOf(current()).length) {
    putBack(id, currentDraft());
    setDraft(current().id, EMPTY);
  }
  open(id);
}

function joined(first, second) {
  return { text: [first.text, second.text].filter(Boolean).join("\n\n"), files: [...first.files, ...second.files] };
}

/** Before whatever has been written since. */
function putBack(id, message) {
  const { editing, ...draft } = draftOf(id);
  setDraft(id, editing ? { ...draft, editing: { ...editing, aside: joined(message, editing.aside) } } : joined(message, draft));
}

export function edit(turn) {
  const [{ id, turns }, { editing, ...draft }] = [current(), currentDraft()];
  setDraft(id, { text: turns[turn].text, files: turns[turn].files, editing: { turn, aside: editing?.aside ?? draft } });
}

export function cancelEdit() {
  setDraft(current().id, currentDraft().editing.aside);
}

// Sending

export function sendDraft() {
  const [{ id, turns }, draft] = [current(), currentDraft()];
  if (isEmpty(draft)) return note("chat", "Not sent", "Write a message or add a file first.");
  if (openReply(current())) return note("chat", "Not sent", "Wait for the reply, or stop it.", "warning");
  setDraft(id, draft.editing?.aside ?? EMPTY);
  return send(draft, draft.editing?.turn ?? turns.length, "draft");
}

export const retry = () => send(current().turns.at(-1), current().turns.length - 1, "retry");

/** The message takes the place of turn `at` and those after it. `source` is "draft", "retry" or "example". */
export async function send({ text, files }, at, source) {
  const [{ id }, chosen, reply] = [current(), settings(), { id: newId(), text: "" }];
  update(id, { pending: { at, source, turn: { text, files, reply } }, changed: Date.now() });
  sentHere.add(reply.id);
  note("chat");
  forgetRemovals();
  await uploaded(files);
  const isWaiting = () => load(id).pending?.turn.reply.id === reply.id;
  if (!isWaiting()) return;
  try {
    const problem = load(id).pending.turn.files.find((file) => !file.id);
    if (problem) throw new Error(problemWith(problem));
    await call(`replies/${reply.id}`, { turns: turnsOf(load(id)), ...chosen });
    if (isWaiting()) update(id, { pending: { ...load(id).pending, isPosted: true } });
  } catch (error) {
    if (isWaiting()) refuse(id, error.message);
  }
}

function refuse(id, words) {
  const { turns, pending } = load(id);
  update(id, { pending: undefined });
  if (pending.source === "draft" && pending.at < turns.length && !draftOf(id).editing) {
    setDraft(id, { ...joined(pending.turn, EMPTY), editing: { turn: pending.at, aside: draftOf(id) } });
  } else if (pending.source === "draft") putBack(id, pending.turn);
  if (words) note("chat", "Not sent", words);
}

function accept(id) {
  const { pending, ...before } = load(id);
  const dropsTurns = pending.at < before.turns.length - 1;
  if (dropsTurns) add({ ...before, changed: before.changed - 1, title: `${titleOf(before)} (before an edit)` });
  if (dropsTurns) note("chat", "Edited", "The conversation as it was is kept under Conversations.", "");
  update(id, { turns: turnsOf(load(id)), pending: undefined });
}

export function stop(id = current().id) {
  const reply = openReply(load(id));
  if (!reply) return;
  if (load(id).pending) refuse(id);
  call(`jobs/${reply.id}/stop`).then(refresh, () => {}); // a reply that nobody follows ends by itself
}

const lengthOf = ({ text, reasoning = "" }) => text.length + reasoning.length;

/** Copies the server's news into each reply that is under way, whichever conversation is open. */
function followReplies() {
  for (const { id, pending } of browserStore.all("chat/")) {
    const reply = openReply(load(id));
    const news = reply && (!pending || pending.isPosted) ? topic(`reply/${reply.id}`) : undefined;
    if (news === undefined || (pending && news?.isWaiting)) continue;
    if (pending && (!news || news.refusal)) {
      refuse(id, news?.refusal ?? "The server did not get it.");
      continue;
    }
    if (pending) accept(id);
    if (news) rendered.set(reply.id, { facts: news.reply.facts, html: news.html });
    if (news && sentHere.has(reply.id)) speaker.follow(reply.id, news.playlist);
    const [{ turns }, heard] = [load(id), news?.reply ?? { facts: CUT_OFF }];
    if (!heard.facts && lengthOf(heard) <= lengthOf(reply)) continue; // another tab may be ahead of this one
    update(id, { turns: turns.with(-1, { ...turns.at(-1), reply: { ...reply, ...heard } }) });
  }
}

// A message that was on its way when the page went may have arrived. The server will say.
for (const { id, pending } of browserStore.all("chat/")) if (pending) update(id, { pending: { ...pending, isPosted: true } });
open(tabStore.get("chat") ?? browserStore.get("chat") ?? newId());
onRedraw(followReplies);

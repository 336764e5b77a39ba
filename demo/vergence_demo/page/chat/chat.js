// The Chat tab's smaller elements: the message box, the list of conversations, the settings, Export and Import.

import { download } from "../browser/files.js";
import { formatOf } from "../browser/formats.js";
import { MessageBox } from "../browser/message_box.js";
import { banner, dismissal, note } from "../browser/notes.js";
import { call, model } from "../browser/server.js";
import { browserStore } from "../browser/store.js";
import { View, fill, html, newId, redraw, show } from "../browser/views.js";
import * as chats from "./conversations.js";
import "./preview/preview.js";
import "./transcript.js";

class ChatBox extends MessageBox {
  place = "chat";
  send = chats.sendDraft;
  stop = chats.stop;

  get key() {
    return `draft/${chats.current().id}`;
  }

  get isBusy() {
    return Boolean(chats.openReply(chats.current()));
  }

  setUp() {
    super.setUp();
    // Another tab may have deleted the conversation, and a draft is found only by way of one.
    this.addEventListener("input", () => chats.current().changed || chats.update(chats.current().id, {}));
    this.addEventListener("keydown", ({ key }) => key === "Escape" && this.draft.editing && chats.cancelEdit());
    if (matchMedia("(hover: hover)").matches) this.field.focus({ preventScroll: true });
  }
}

/** What stands for as long as it is so: an open edit, something that can be brought back, a full store. */
class ChatState extends View {
  actions = { back: chats.bringBack, dismiss: chats.forgetRemovals, keep: chats.cancelEdit };

  draw() {
    const [removal, { editing }] = [chats.removals().at(-1), chats.currentDraft()];
    const later = editing && chats.current().turns.length - editing.turn - 1;
    const edit = { title: "Editing", words: `Sending replaces this turn${later ? ` and the ${later} after it` : ""}.` };
    const full = "This browser's storage is full or blocked, so a reload would lose the latest changes. Export or delete some conversations.";
    show(this, html`${[
      !browserStore.isSaved && banner({ kind: "bad", title: "Not saved", words: full }),
      removal && banner(removal, html`<button name="back" class="plain">Bring it back</button>${dismissal}`),
      editing && banner(edit, html`<button name="keep" class="plain">Cancel</button>`),
    ]}`);
  }
}

class ChatList extends View {
  #isOpen = false;
  #renamed = null;

  actions = {
    list: () => this.#unfold(!this.#isOpen),
    new: () => this.#leave(chats.startNew),
    open: (id) => this.#leave(() => chats.open(id)),
    clear: () => this.#leave(() => chats.remove(chats.current().id, "Cleared")),
    delete: (id) => chats.remove(id, "Deleted"),
    rename: (id) => this.#rename(id),
    import: () => this.querySelector("[type=file]").click(),
  };

  setUp() {
    this.innerHTML = html`<div class="bar"></div><div class="list"></div><input type="file" accept=".json,application/json"
      aria-label="Import a conversation" hidden>`;
    this.querySelector("[type=file]").addEventListener("change", async ({ target }) => {
      const [file] = target.files;
      target.value = "";
      this.#unfold(false);
      await importFile(file);
    });
    this.addEventListener("focusout", ({ target }) => target.matches(".list input") && this.#endRenaming(target.value));
    this.addEventListener("keydown", ({ key, target, isComposing }) => {
      if (isComposing || !["Enter", "Escape"].includes(key)) return;
      if (target.matches(".list input")) this.#endRenaming(key === "Enter" ? target.value : null);
      else if (key === "Escape") this.#unfold(false);
    });
    document.addEventListener("pointerdown", ({ target }) => this.#isOpen && !this.contains(target) && this.#unfold(false));
  }

  #unfold(isOpen) {
    if (!isOpen && this.querySelector(".list :focus")) this.querySelector("[name=list]").focus();
    this.#isOpen = isOpen;
    redraw();
  }

  #leave(action) {
    action();
    this.#unfold(false);
  }

  #rename(id) {
    this.#renamed = id;
    this.draw();
    this.querySelector(".list input").select();
    this.querySelector(".list input").focus();
  }

  #endRenaming(title) {
    if (this.#renamed && title !== null) chats.update(this.#renamed, { title: title.trim() });
    this.#renamed = null;
    redraw();
  }

  draw() {
    const [open, all] = [chats.current(), chats.listed()];
    const isUnused = String(!chats.turnsOf(open).length);
    show(this.querySelector(".bar"), html`<button name="list" class="plain" aria-expanded="${String(this.#isOpen)}">Conversations</button><span
      class="title">${isUnused === "false" && chats.titleOf(open)}</span><button name="new" class="plain" aria-disabled="${isUnused}">New
      chat</button><button name="clear" class="plain" aria-disabled="${isUnused}" title="Delete this conversation">Clear</button>`);
    const list = this.#isOpen && html`<ul>${all.map((one) => this.#row(one, one.id === open.id))}</ul><button name="import"
      class="plain">Import JSON</button><p class="hint">${all.length ? "" : "None yet. "}${model()?.keeping}</p>`;
    show(this.querySelector(".list"), html`${list}`);
  }

  #row(conversation, isOpen) {
    const [{ id, changed }, title] = [conversation, chats.titleOf(conversation)];
    const time = new Date(changed).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const name = id === this.#renamed
      ? html`<input value="${title}" aria-label="Name" maxlength="200">`
      : html`<button name="open" value="${id}" aria-current="${String(isOpen)}"><span>${title}</span><time class="hint">${time}</time></button>`;
    return html`<li>${name}<span class="actions"><button name="rename" value="${id}" aria-label="Rename ${title}">Rename</button><button
      name="delete" value="${id}" aria-label="Delete ${title}">Delete</button></span></li>`;
  }
}

async function importFile(file) {
  try {
    const { turns, numbers, warnings, ...rest } = await call(`import?name=${encodeURIComponent(file.name)}`, file);
    for (const { reply } of turns) reply.id = newId();
    chats.open(chats.add({ ...rest, turns, numbers: { [model().name]: numbers } }));
    if (warnings.length) note("chat", "Imported", warnings.join(" "), "warning");
  } catch (error) {
    note("chat", "Not imported", error.message);
  }
}

async function exportAs(form) {
  const conversation = chats.current();
  try {
    if (!chats.turnsOf(conversation).length) throw new Error("There is no conversation yet.");
    const body = { turns: chats.turnsOf(conversation), title: chats.titleOf(conversation), ...chats.settings() };
    const { file, warnings } = await call(`export/${form}`, body);
    download(file);
    note("chat", warnings.length ? "Exported" : "", warnings.join(" "), "warning");
  } catch (error) {
    note("chat", "Not exported", error.message);
  }
}

class ChatTools extends View {
  #lastReply;

  actions = {
    export: exportAs,
    format: () => {
      this.querySelector("reply-format").toggleAttribute("hidden");
      redraw();
    },
  };

  setUp() {
    this.innerHTML = html`<button name="format"></button><reply-format scope="chat" hidden></reply-format><thinking-switch
      scope="chat" hidden></thinking-switch><button name="export" value="markdown" class="plain">Export Markdown</button><button name="export"
      value="json" class="plain">Export JSON</button><label id="speak" hidden><input type="checkbox"> Speak replies <span
      class="hint"></span></label><p class="hint" id="keeping"></p>`;
    this.querySelector("#speak").addEventListener("change", ({ target }) => chats.update(chats.current().id, { speak: target.checked }));
  }

  draw() {
    const { speech, keeping } = model() ?? {};
    const isMute = Boolean(speech?.why_mute);
    const lastReply = chats.current().turns.at(-1)?.reply.id;
    if (lastReply !== this.#lastReply) this.querySelector("reply-format").hidden = true; // which makes room for the reply
    this.#lastReply = lastReply;
    const isJson = formatOf(chats.current()).mode !== "text";
    Object.assign(this.querySelector("[name=format]"), {
      textContent: isJson ? "Schema: on" : "Schema",
      className: isJson ? "plain primary" : "plain",
      ariaExpanded: String(!this.querySelector("reply-format").hidden),
    });
    this.querySelector("#speak").hidden = !speech;
    this.querySelector("#speak span").textContent = speech?.why_mute ?? "";
    Object.assign(this.querySelector("#speak input"), { checked: !isMute && (chats.current().speak ?? true), disabled: isMute });
    this.querySelector("#keeping").textContent = keeping ?? "";
  }
}

class SystemPrompt extends View {
  setUp() {
    this.innerHTML = html`<label>System prompt<textarea rows="2" dir="auto"></textarea></label>`;
    this.addEventListener("input", ({ target }) => chats.update(chats.current().id, { system: target.value }));
  }

  draw() {
    fill(this.querySelector("textarea"), chats.current().system ?? "");
  }
}

customElements.define("chat-box", ChatBox);
customElements.define("chat-state", ChatState);
customElements.define("chat-list", ChatList);
customElements.define("chat-tools", ChatTools);
customElements.define("system-prompt", SystemPrompt);

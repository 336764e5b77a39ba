// Draws the open conversation.

import { isUploading, problemWith, thumbnailOf, uploadExample, urlOf } from "../browser/files.js";
import { note } from "../browser/notes.js";
import { Query, address, isOnline, model } from "../browser/server.js";
import { View, html, redraw, show, trusted } from "../browser/views.js";
import { compareTurn } from "../compare/compare.js";
import * as chats from "./conversations.js";

const NEAR_THE_END = 8; // pixels

class Transcript extends View {
  #markdown = new Query("markdown");
  #doubted = new Set(); // the replies that show their doubtful words
  #last;
  #follows = true; // the end stays in view, until the visitor scrolls away from it

  actions = {
    edit: (turn) => this.#toBox(chats.edit, Number(turn)),
    keep: () => this.#toBox(chats.cancelEdit),
    undo: () => this.#toBox(chats.undo),
    retry: chats.retry,
    copy: (turn, button) => copy(chats.turnsOf(chats.current())[turn].reply.text, button),
    doubt: (id) => {
      if (!this.#doubted.delete(id)) this.#doubted.add(id);
      redraw();
    },
    compare: (turn) => compareTurn(chats.turnsOf(chats.current()).slice(0, Number(turn) + 1), chats.settings()),
    example: (index) => this.#toBox(tryExample, model().examples[index]),
  };

  setUp() {
    // A picture gets its height only when it has loaded.
    for (const event of ["load", "loadedmetadata"]) this.addEventListener(event, () => this.#follow(), true);
    let top = 0;
    this.addEventListener("scroll", () => {
      const isAtTheEnd = this.scrollHeight - this.scrollTop - this.clientHeight < NEAR_THE_END;
      if (isAtTheEnd || this.scrollTop < top) this.#follows = isAtTheEnd;
      top = this.scrollTop;
    });
    new ResizeObserver(() => this.#follow()).observe(this);
  }

  #follow() {
    if (this.#follows) this.scrollTop = this.scrollHeight;
  }

  #toBox(action, argument) {
    action(argument);
    if (matchMedia("(hover: hover)").matches) document.querySelector("#message textarea").focus(); // no keyboard pops up
  }

  draw() {
    const conversation = chats.current();
    const [turns, open] = [chats.turnsOf(conversation), chats.openReply(conversation)];
    this.#renderStored(turns);
    const last = turns.at(-1)?.reply.id;
    if (last !== this.#last) [this.#last, this.#follows] = [last, true];
    const state = { count: turns.length, open, isPending: Boolean(conversation.pending), edited: chats.currentDraft().editing?.turn };
    const rows = turns.length ? turns.map((turn, index) => this.#turn(turn, index, state)) : [invitation()];
    while (this.children.length > rows.length) this.lastChild.remove();
    rows.forEach((row, index) => show(this.children[index] ?? this.appendChild(document.createElement("div")), row));
    this.ariaBusy = String(Boolean(open));
    this.#follow();
  }

  /** The server turns Markdown into HTML: with the news while a reply runs, and on request for a stored one. */
  #renderStored(turns) {
    const lacking = turns.map(({ reply }) => reply).filter(({ id, facts }) => facts && chats.rendered.get(id)?.facts !== facts);
    const answer = lacking.length && this.#markdown.ask(lacking);
    if (!answer?.html || !this.#markdown.isCurrent) return;
    lacking.forEach(({ id, facts }, index) => chats.rendered.set(id, { facts, html: answer.html[index] }));
  }

  #turn({ text, files, reply }, index, { count, open, isPending, edited }) {
    const button = (name, label, isOff) => html`<button name="${name}" value="${index}" aria-disabled="${String(Boolean(isOff))}">${label}</button>`;
    const isOpen = reply === open;
    const answer = chats.rendered.get(reply.id);
    let words = answer ? trusted((answer.typeset ??= typeset(answer.html)) ?? answer.html) : html`<p class="raw">${reply.text}</p>`;
    if (isOpen && !reply.text.trim() && !reply.reasoning?.trim()) words = html`<div class="waiting">${activity(files, isPending)}…</div>`;
    const speech = reply.speech && !problemWith(reply.speech) && html`<audio src="${urlOf(reply.speech)}" title="The spoken reply" controls></audio>`;
    const footnote = reply.facts && html`<div class="footnote">${[reply.facts, ...(reply.notices ?? [])].map((line) => html`<div>${line}</div>`)}</div>`;
    const isDoubted = this.#doubted.has(reply.id);
    const doubt = reply.doubts?.length > 0 && html`<button name="doubt" value="${reply.id}" aria-pressed="${String(isDoubted)}">Doubtful words</button>`;
    return html`<div class="question ${index === edited && "edited"}"><div class="media">${files.map(medium)}</div>${
      text.trim() && html`<div class="words" dir="auto">${text}</div>`}<div class="actions">${
      index === edited ? button("keep", "Cancel the edit") : button("edit", "Edit", isOpen)}</div></div><div
      class="bot-row"><div class="answer ${isDoubted && "doubting"}" dir="auto">${words}</div><div>${speech}${footnote}</div><div class="actions">${[
        button("copy", "Copy", isOpen),
        index === count - 1 && [button("retry", "Retry", isOpen), button("undo", "Undo", isOpen)],
        button("compare", "Compare with transformers", isOpen),
        doubt,
      ]}</div></div>`;
  }
}

function activity(files, isPending) {
  if (!isOnline) return "Waiting for the server";
  if (files.some(isUploading)) return "Uploading";
  if (isPending && model()?.is_reloading) return "The model is being reloaded. Your message is sent as soon as it is back";
  return files.some((file) => file.kind !== "audio") ? "Looking" : files.length ? "Listening" : "Reading";
}

function medium(file) {
  const problem = problemWith(file);
  if (problem || !file.id) return html`<span class="missing">${problem || file.name}</span>`;
  if (file.kind === "video") return html`<video src="${urlOf(file)}" title="${file.name}" controls preload="metadata"></video>`;
  if (file.kind === "audio") return html`<audio src="${urlOf(file)}" title="${file.name}" controls preload="metadata"></audio>`;
  const pages = file.pages?.trim() ? `Pages ${file.pages}` : `${file.page_count} pages`;
  const first = thumbnailOf(file, Math.min(parseInt(file.pages) || 1, file.page_count ?? 1));
  return html`<a href="${first}&large=1" target="_blank"><img src="${first}" alt="${file.name}" title="${file.name}">${
    file.page_count > 1 && html`<span class="paging">${pages}</span>`}</a>`;
}

function invitation() {
  const { takes, examples } = model() ?? {};
  if (!examples) return "";
  const [title, words] = takes.includes("image")
    ? ["Ask about a picture", "Drop, paste or attach one below, or a PDF. Or try one of these."]
    : ["Write the start of a text", "The model continues it."];
  const cards = examples.map(({ text, picture }, index) => html`<button class="example" name="example" value="${index}">${
    picture && html`<img src="${address(`examples/${picture}`)}" alt="">`}${text}</button>`);
  return html`<div class="invitation"><h2>${title}</h2><p>${words}</p><div class="examples">${cards}</div></div>`;
}

async function tryExample({ text, picture }) {
  try {
    const files = picture ? [await uploadExample(picture)] : [];
    if (!chats.turnsOf(chats.current()).length) chats.send({ text, files }, 0, "example");
  } catch (error) {
    note("chat", "Not sent", error.message);
  }
}

let katex, katexAsked;

/** The HTML with its formulas set, or null until KaTeX, which comes with Gradio, has loaded. */
function typeset(markup) {
  if (!markup.includes('<span class="formula')) return markup;
  if (!katexAsked && model()?.katex) {
    katexAsked = true;
    const [script, href] = model().katex.map((name) => address(`../assets/${name}`));
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    import(script).then((module) => (katex = module.default)).then(redraw, console.warn);
  }
  if (!katex) return null;
  const holder = Object.assign(document.createElement("template"), { innerHTML: markup });
  for (const formula of holder.content.querySelectorAll(".formula")) {
    const options = { displayMode: formula.matches(".display"), throwOnError: false, strict: false, maxSize: 20 };
    formula.innerHTML = katex.renderToString(formula.textContent, options);
  }
  return holder.innerHTML;
}

// `navigator.clipboard` is missing on a page that is served over plain HTTP.
function copy(text, button) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", write);
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", write);
  setTimeout(() => button.name === "copy" && (button.textContent = "Copy"), 1500);
}

customElements.define("chat-transcript", Transcript);

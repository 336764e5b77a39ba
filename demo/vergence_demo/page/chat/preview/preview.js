// "What the model sees". It sends the server the request as it stands, and shows what comes back.

import { nameOf, problemWith, thumbnailOf } from "../../browser/files.js";
import { isEmpty } from "../../browser/message_box.js";
import { Query, model } from "../../browser/server.js";
import { View, html, redraw, show, trusted } from "../../browser/views.js";
import * as chats from "../conversations.js";

const TYPING_MS = 400;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class ModelView extends View {
  #picture = new Query("preview/picture");
  #request = new Query("preview/request");
  #files = [];
  #chosen = -1;
  #page; // of the chosen file
  #spots = {}; // a picture's id and page: where its magnifier is, in shares of its width and height
  #typed = { text: "", settled: "" };

  actions = {
    choose: (index) => {
      this.#chosen = Number(index);
      redraw();
    },
    page: (page) => {
      this.#page = Number(page);
      redraw();
    },
  };

  setUp() {
    this.innerHTML = html`<div class="files"></div><div class="pages"></div><div class="picture"></div><div class="request"></div>`;
    this.addEventListener("click", ({ target, clientX, clientY }) => {
      const box = target.closest(".overview")?.getBoundingClientRect();
      if (box) this.#look((clientX - box.left) / box.width, (clientY - box.top) / box.height);
    });
    this.addEventListener("keydown", (event) => {
      if (!(event.key in ARROWS) || !event.target.matches(".overview")) return;
      event.preventDefault();
      const [across, down] = ARROWS[event.key];
      const whole = this.querySelector("svg").viewBox.baseVal;
      const { x, y, width, height } = this.querySelector("rect").getBBox();
      this.#look((x + (width * (1 + across)) / 2) / whole.width, (y + (height * (1 + down)) / 2) / whole.height);
    });
  }

  draw() {
    if (!model()) return;
    const turns = this.#turns();
    const files = turns.flatMap((turn) => turn.files);
    if (JSON.stringify(files) !== JSON.stringify(this.#files)) [this.#files, this.#chosen] = [files, files.length - 1];
    const [file, { system, think, numbers }] = [files[this.#chosen], chats.settings()];
    const limits = { most_tokens: numbers.most_tokens, fewest_tokens: numbers.fewest_tokens };
    const [selector, strip, picture, request] = this.children;

    const buttons = files.map((one, index) => html`<button name="choose" value="${index}" aria-pressed="${String(one === file)}">${nameOf(one)}</button>`);
    show(selector, html`${files.length > 1 && buttons}`);
    const chosen = file?.kind === "image" && !file.page_count ? undefined : file;
    showAnswer(request, this.#request, !turns.every(isEmpty) && { turns, system, think, numbers: limits, chosen });
    const pages = (file && this.#request.answer?.of === file.id && this.#request.answer.pages) || [];
    if (!pages.some(({ page }) => page === this.#page)) this.#page = pages[0]?.page ?? 1;
    show(strip, html`${pages.map((one) => pageButton(file, one, one.page === this.#page))}`);
    if (!model().takes.length) showHint(picture, "This model takes text only.");
    else if (!file) showHint(picture, "Add a picture, and it shows here at the size that the model gets it.");
    else showAnswer(picture, this.#picture, file.kind === "image" && { file, page: this.#page, numbers: limits, spot: this.#spots[this.#shown] });
  }

  get #shown() {
    return `${this.#files[this.#chosen].id}/${this.#page}`;
  }

  /** As they would be sent now. */
  #turns() {
    const draft = chats.currentDraft();
    const usable = (files) => files.filter((file) => file.id && !problemWith(file));
    const earlier = chats.turnsOf(chats.current()).slice(0, draft.editing?.turn);
    return [
      ...earlier.map(({ text, files, reply }) => ({ text, files: usable(files), reply: reply.facts ? { text: reply.text, reasoning: reply.reasoning } : {} })),
      { text: this.#settled(draft.text), files: usable(draft.files) },
    ];
  }

  /** The draft's words count too, once the typing pauses. */
  #settled(text) {
    const typed = this.#typed;
    if (text !== typed.text) {
      clearTimeout(typed.timer);
      typed.text = text;
      typed.timer = setTimeout(() => {
        typed.settled = text;
        redraw();
      }, TYPING_MS);
    }
    if (!text) typed.settled = "";
    return typed.settled;
  }

  #look(x, y) {
    this.#spots[this.#shown] = [x, y];
    redraw();
  }
}

function pageButton(file, { page, tokens }, isShown) {
  return html`<button name="page" value="${page}" aria-pressed="${String(isShown)}"><img src="${thumbnailOf(file, page)}" alt=""
    loading="lazy">Page ${page}<span class="hint">${tokens.toLocaleString("en")} tokens</span></button>`;
}

function showHint(part, words) {
  part.ariaBusy = "false";
  show(part, html`<p class="hint empty">${words}</p>`);
}

/** An answer to an earlier question stays, dimmed, until the new one comes. */
function showAnswer(part, query, body) {
  const answer = body ? query.ask(body) : query.forget();
  part.ariaBusy = String(Boolean(body) && !query.isCurrent);
  show(part, answer?.refusal ? html`<div class="banner bad">${answer.refusal}</div>` : trusted(answer?.html ?? ""));
}

customElements.define("model-view", ModelView);

// Starts the page's scripts, and joins them to Gradio's components.

import "../batch/batch.js";
import "../chat/chat.js";
import "../compare/compare.js";
import "../tune/tune.js";
import { defineControls } from "./controls.js";
import { defineFormats } from "./formats.js";
import { isOnline, model, refresh } from "./server.js";
import { browserStore, tabStore } from "./store.js";
import { onRedraw, showTab } from "./views.js";

/** Once each tab has said where its settings are stored. */
export function start() {
  defineControls();
  defineFormats();
}

let release;
onRedraw(() => {
  // After a failed event Gradio reloads the page, so its forms take no clicks while the server is away.
  document.querySelectorAll(".needs-server").forEach((form) => (form.inert = !isOnline));
  if (model() && (release ??= model().release) !== model().release && browserStore.isSaved) location.reload();
});

addEventListener("beforeunload", (event) => browserStore.isSaved || event.preventDefault());

export { refresh };

/** The value of one of Gradio's fields, as `remember` in widgets.py keeps it. */
export const recall = (name, otherwise) => browserStore.get("fields")?.[name] ?? otherwise;

export function remember(name, value) {
  browserStore.set("fields", { ...browserStore.get("fields"), [name]: value });
  refresh();
}

const firstTab = tabStore.get("tab"); // read now, since Gradio reports the Chat tab as selected while it starts
export const rememberTab = (id) => tabStore.set("tab", id);
export const recallTab = () => showTab(firstTab);

/** Also for the first. */
export function onNewModel(listener) {
  let id;
  onRedraw(() => model() && id !== model().id && listener((id = model().id)));
}

/** A click on a button of a live view becomes an event of the Gradio component that holds it. */
export function forwardClicks(element, trigger) {
  element.addEventListener("click", ({ target }) => {
    const button = target.closest("button[name]");
    if (button) trigger("click", { name: button.name, value: button.value });
  });
}

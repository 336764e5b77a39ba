// The few things that must happen in the browser.
window.vergence = {
  shows: (selector) => Boolean(document.querySelector(selector)?.offsetParent),

  // The buttons that bubbles.py draws.
  watchConversation(trigger) {
    document.addEventListener("click", ({ target }) => {
      const button = target.closest?.("#conversation .actions button");
      if (!button) return;
      const turn = Number(button.value);
      if (button.name === "copy") this.copy(button);
      else if (button.name === "keep") trigger("edit", { turn: null });
      else trigger(button.name === "compare" ? "select" : button.name, { turn });
    });
  },

  watchPreview(element, trigger) {
    element.addEventListener("click", ({ target, clientX, clientY }) => {
      const button = target.closest(".files button");
      const box = target.closest(".overview")?.getBoundingClientRect();
      if (button) trigger("select", { file: Number(button.value) });
      if (box) trigger("select", { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height });
    });
  },

  // `navigator.clipboard` is missing on a page that is served over plain HTTP.
  copy(button) {
    const write = (event) => {
      event.clipboardData.setData("text/plain", button.value);
      event.preventDefault();
    };
    document.addEventListener("copy", write, { once: true });
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", write);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  },

  download(href) {
    if (href) Object.assign(document.createElement("a"), { href, download: "" }).click();
  },
};

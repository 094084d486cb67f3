// What the keys and the buttons do, and the sheet that lists them.
import { html } from "./dom.js";

/** Each command has its `keys` as KeyboardEvent.key spells them, and is `shown` as people do. */
export function playerCommands(root, playhead, axis) {
  const command = (label, shown, keys, run) => ({ label, shown, keys, run });
  const step = (sign) => (event) => playhead.step(sign * (event.shiftKey ? 10 : 1));
  return {
    back: command("Previous frame", "←", ["ArrowLeft", ","], step(-1)),
    forward: command("Next frame", "→", ["ArrowRight", "."], step(1)),
    play: command("Play or pause", "Space", [" ", "k"], () => playhead.toggle()),
    leap: command("Ten frames", "Shift ← →", []),
    previousMark: command("Previous mark", "[", ["[", "PageUp"], () => playhead.jumpToMark(-1)),
    nextMark: command("Next mark", "]", ["]", "PageDown"], () => playhead.jumpToMark(1)),
    first: command("First frame", "Home", ["Home"], () => playhead.jump(0)),
    last: command("Last frame", "End", ["End"], () => playhead.jump(playhead.clip.frames - 1)),
    zoomIn: command("Zoom in", "+", ["+", "="], () => axis.zoom(2, playhead.frame)),
    zoomOut: command("Zoom out", "−", ["-"], () => axis.zoom(0.5, playhead.frame)),
    fit: command("Whole video", "0", ["0"], () => axis.view(0, axis.count)),
    overlays: command("Overlays", "O", ["o"], () => root.toggleAttribute("data-bare")),
    wheel: command("Zoom at the pointer", "Ctrl wheel", []),
    help: command("Keys", "?", ["?"], () => root.toggleAttribute("data-help")),
  };
}

/** Whether the focused element has its own use for this key. */
function claims(target, key) {
  if (target.matches("input[type=range]")) return /^(Arrow|Home|End|Page)/.test(key);
  if (target.matches("button, a"))
    return [" ", "Enter"].includes(key) && target.matches(":focus-visible");
  return target.matches("input, select");
}

export function listenToKeys(root, commands) {
  root.tabIndex = 0;
  root.addEventListener("keydown", (event) => {
    // JupyterLab keeps its keys for saving and running. Plain ones would edit the notebook.
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const command = Object.values(commands).find(({ keys }) => keys.includes(key));
    const hasControl = (event.ctrlKey && !event.altKey) || event.metaKey;
    if (hasControl && (event.shiftKey || !command?.withControl)) return;
    if (event.shiftKey && event.key === "Enter") return;
    event.stopPropagation();
    if (event.key === "Escape") root.removeAttribute("data-help");
    if ((event.altKey && event.key.startsWith("Arrow")) || claims(event.target, event.key)) return;
    if (!command || event.defaultPrevented) return;
    event.preventDefault();
    command.run(event);
  });
  // After a control is used with the mouse, the arrow keys go back to stepping.
  const refocus = () => root.focus({ preventScroll: true });
  let byMouse = false;
  root.addEventListener("keydown", () => (byMouse = false), true);
  root.addEventListener("pointerdown", () => (byMouse = true), true);
  root.addEventListener("change", ({ target }) => byMouse && target.matches("select") && refocus());
  root.addEventListener(
    "click",
    ({ target, detail }) => {
      if (
        detail &&
        !target.closest(
          "select, input:not([type=range]), label:has(select, input:not([type=range]))",
        )
      )
        refocus();
    },
    true,
  );
}

export function createKeySheet(root, commands) {
  const rows = Object.values(commands).map(({ label, shown }) =>
    html("div", {}, label, html("kbd", {}, shown)),
  );
  return html("div.vi-help", { onclick: () => root.removeAttribute("data-help") }, rows);
}

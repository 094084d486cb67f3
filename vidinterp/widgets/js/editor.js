// The annotation editor: its commands, its toolbar, and their place in the player.
import { adjustBox, createBoxOverlay } from "./box_overlay.js";
import { fill, html, setText } from "./dom.js";
import { EditQueue } from "./edit_queue.js";
import { FrameEditor } from "./frame_editor.js";

/** @import { Link } from "./link.js" */
/** @import { Playhead } from "./playhead.js" */
/**
 * As in keys.js. `withControl` makes it also respond to its key with Ctrl or Cmd.
 * @typedef {object} Command
 * @property {string} label
 * @property {string} shown
 * @property {string[]} keys
 * @property {(event: Partial<KeyboardEvent>) => void} run
 * @property {boolean} [withControl]
 */
/** @typedef {{element: HTMLElement, playhead: Playhead, commands: Record<string, Command>}} Player */

/** @type {Record<string, number[]>} */
const NUDGE_DIRECTIONS = { w: [0, -1], a: [-1, 0], s: [0, 1], d: [1, 0] };
const NUDGE_STEPS_PER_FRAME_WIDTH = 320;
const HELD_KEY_SPEEDUP = 3;

/**
 * @param {FrameEditor} editor
 * @param {Record<"label" | "track", HTMLInputElement>} inputs
 * @param {(text: string) => void} showHint
 * @returns {Record<string, Command>}
 */
function createEditCommands(editor, inputs, showHint) {
  const { queue, playhead } = editor;
  const hasPicks = queue.annotation.has_picks;

  /** Return whether the boxes are visible, and otherwise say how to show them. */
  function checkBoxesVisible() {
    const isHidden = inputs.label.closest("[data-bare]");
    if (isHidden) showHint("Press O to show the boxes");
    return !isHidden;
  }

  /**
   * Create a command that needs a visible frame. A held key must not label unseen frames.
   * @param {string} label
   * @param {string} shown
   * @param {Command["run"]} action
   * @param {string[]} keys
   * @returns {Command}
   */
  const createCommand = (label, shown, action, keys = [shown.toLowerCase()]) => ({
    label,
    shown,
    keys,
    run(event) {
      playhead.pause();
      if (event.repeat) return;
      editor.commitDraft();
      if (checkBoxesVisible() && editor.isActive) action(event);
    },
  });

  /** @param {boolean} advance */
  function acceptFrame(advance) {
    if (!editor.suggestions && !editor.rows.length) return;
    if (!editor.acceptFrame(advance)) showHint("Draw a box, or press E");
  }

  function addBox() {
    const [width, height] = playhead.clip.size;
    const box = adjustBox(
      [width / 3, height / 4, (2 * width) / 3, 0.75 * height],
      "",
      [0, 0],
      editor,
    );
    editor.saveRow(editor.createRow(box, false));
  }

  /** @type {Command["run"]} The box is saved when the key is released. */
  function nudgeBox({ key = "", shiftKey, repeat }) {
    const { selected } = editor;
    if (!checkBoxesVisible() || !editor.isActive || !selected?.box) return;
    const step = Math.ceil(playhead.clip.size[0] / NUDGE_STEPS_PER_FRAME_WIDTH);
    const distance = step * (repeat ? HELD_KEY_SPEEDUP : 1);
    const offset = NUDGE_DIRECTIONS[key.toLowerCase()].map((sign) => sign * distance);
    const box = adjustBox(selected.box, shiftKey ? "se" : "", offset, editor);
    editor.setFields({ draft: { track: selected.track, label: selected.label, box } });
  }

  function overwriteFrame() {
    const { refused } = queue;
    if (refused?.video === editor.video && refused.frame === editor.frame)
      editor.saveRows(refused.rows);
  }

  /** @type {Command} */
  const skip = {
    label: "Skip to the next pick",
    shown: "N",
    keys: ["n"],
    run: () => {
      editor.commitDraft();
      queue.link.ask("next");
    },
  };
  const acceptLabel = hasPicks ? "Accept all, and go to the next pick" : "Accept all suggestions";
  return {
    accept: createCommand(acceptLabel, "Enter", () => acceptFrame(hasPicks), ["Enter"]),
    ...(hasPicks && { skip }),
    acceptOne: createCommand("Accept the selected box", "Y", () => editor.changeSelected({})),
    addBox: createCommand("New box", "B", addBox),
    select: createCommand("Select the next box", "Q", (e) =>
      editor.selectNext(e.shiftKey ? -1 : 1),
    ),
    move: { label: "Move the box", shown: "W A S D", keys: [..."wasd"], run: nudgeBox },
    resize: { label: "Resize the box", shown: "Shift W A S D", keys: [], run: nudgeBox },
    drawInside: createCommand("Draw over another box", "Shift drag", () => {}, []),
    remove: createCommand("Delete the box", "Del", () => editor.deleteSelected(), [
      "Delete",
      "Backspace",
    ]),
    setClass: createCommand("Set the class", "C", () => inputs.label.focus()),
    setTrack: createCommand("Set the track", "T", () => inputs.track.focus()),
    absent: createCommand("The actor is absent", "X", () => editor.changeSelected({ box: null })),
    empty: createCommand("The frame is empty", "E", () =>
      editor.saveRows([{ track: null, label: null, box: null }]),
    ),
    label: createCommand("Add or remove the frame's label", "L", () =>
      editor.rows.length ? editor.saveRows([]) : acceptFrame(false),
    ),
    overwrite: createCommand("Save a refused edit anyway", "M", overwriteFrame),
    undo: {
      label: "Undo",
      shown: "Z",
      keys: ["z"],
      withControl: true,
      run() {
        editor.commitDraft();
        editor.dismissedTracks.clear();
        queue.undoEdit();
      },
    },
  };
}

/**
 * Create the text field for the selected box's `name`, with its known values as completions.
 * @param {FrameEditor} editor
 * @param {"label" | "track"} name
 * @param {string} title
 * @returns {{element: HTMLElement, input: HTMLInputElement}}
 */
function createNameField(editor, name, title) {
  const options = html("datalist", { id: `vi-${name}-${editor.queue.link.viewer}` });
  const input = html("input", { list: options.id, "aria-label": title, maxlength: 200 });
  const showValue = () => {
    const value = (editor.isActive && editor.selected?.[name]) || "";
    // An empty field lists every completion, so the value is a placeholder while typing.
    input.placeholder = value;
    if (document.activeElement !== input) input.value = value;
  };
  const getSelection = () => [editor.video, editor.frame, editor.selected?.track].join("\n");
  let selection = "";
  input.addEventListener("focus", () => {
    selection = getSelection();
    const tracks = [...editor.trackClasses.keys()];
    const names = name === "label" ? editor.queue.annotation.classes : tracks;
    fill(
      options,
      names.map((value) => html("option", { value })),
    );
    input.value = "";
  });
  input.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape") input.value = "";
    if (key !== "Escape" && (key !== "Enter" || isComposing)) return;
    // After this event, by when the browser has filled in a highlighted completion.
    setTimeout(() =>
      /** @type {HTMLElement} */ (input.closest(".vi-root")).focus({ preventScroll: true }),
    );
  });
  input.addEventListener("blur", () => {
    const value = input.value.trim();
    if (
      value &&
      selection === getSelection() &&
      editor.isActive &&
      value !== editor.selected?.[name]
    ) {
      if (name === "label") editor.lastClass = value;
      editor.changeSelected({ [name]: value });
    }
    showValue();
  });
  // A click elsewhere would change the selection before the field loses the focus.
  addEventListener("pointerdown", ({ target }) => target !== input && input.blur(), {
    signal: editor.queue.link.signal,
    capture: true,
  });
  editor.addEventListener("change", showValue);
  return {
    element: html(
      "label.vi-name-field",
      { "data-name": name },
      title,
      html("kbd", {}, title[0]),
      input,
      options,
    ),
    input,
  };
}

/**
 * @param {EditQueue} queue
 * @returns {[string, string]} The state, for the stylesheet, and its text.
 */
function describeSaveState({ pending, retained, refused, isOffline, history, annotation }) {
  if (pending.length && isOffline) return ["failed", `${pending.length} not saved: no connection`];
  if (pending.length) return ["saving", "Saving…"];
  if (retained.length) return ["failed", `${retained.length} not saved: reload to retry`];
  if (refused) return ["failed", "Not saved"];
  return history.length ? ["saved", `Saved in ${annotation.file}`] : ["idle", annotation.file];
}

/**
 * Keep the image that Python sends for the next pick, until the player shows that video.
 * @param {Link} link
 * @param {Playhead} playhead
 */
function usePrefetchedImages(link, playhead) {
  /** @type {[object, DataView<ArrayBuffer>[]] | null} */
  let prefetched = null;
  link.onMessage("frames", (/** @type {{viewer: string | null}} */ message, buffers) => {
    if (message.viewer === null) prefetched = [message, buffers];
  });
  link.watch("clip", () => prefetched && playhead.pictures.receive(...prefetched));
}

/**
 * Add the editor to `player`, and its keys to `player.commands`.
 * @param {Link} link
 * @param {Player} player
 */
export function attachEditor(link, { element, playhead, commands }) {
  const picture = /** @type {HTMLElement} */ (element.querySelector(".vi-frame"));
  const queue = new EditQueue(link);
  const isPainted = () => picture.dataset.frame === String(playhead.frame);
  const editor = new FrameEditor(queue, playhead, isPainted);
  const classField = createNameField(editor, "label", "Class");
  const trackField = createNameField(editor, "track", "Track");
  const status = html("span.vi-save-state.vi-name", { role: "status" });
  const inputs = { label: classField.input, track: trackField.input };
  Object.assign(
    commands,
    createEditCommands(editor, inputs, (text) => setText(status, text)),
  );

  // A labeled pick leaves the table, which then has no current row to step from.
  const { run: selectNextRow } = commands.down;
  commands.down.run = (event) => {
    const { chosen } = /** @type {{chosen: number | null}} */ (link.get("table"));
    (chosen === null && commands.skip ? commands.skip.run : selectNextRow)(event);
  };

  const texts = {
    accept: "Accept",
    skip: "Skip",
    addBox: "Box",
    remove: "Delete",
    absent: "Absent",
    empty: "Empty",
    undo: "Undo",
    overwrite: "Save mine",
  };
  const buttons = Object.entries(texts).flatMap(([name, text]) => {
    if (!commands[name]) return [];
    const { label, shown, run } = commands[name];
    const attributes = { title: label, "data-command": name, onclick: () => run({}) };
    return [html("button.vi-edit-button", attributes, text, html("kbd", {}, shown))];
  });
  const overwrite = /** @type {HTMLElement} */ (buttons.pop());
  const fields = [classField.element, trackField.element];
  const toolbar = html("div.vi-edit-bar", {}, buttons, fields, status, overwrite);

  editor.addEventListener("change", () => {
    const [state, text] = editor.draft ? ["saving", "Editing…"] : describeSaveState(queue);
    const { refused } = queue;
    Object.assign(status, { title: text }).dataset.state = state;
    setText(status, text);
    overwrite.hidden = refused?.video !== editor.video || refused.frame !== editor.frame;
  });
  picture.parentElement?.append(createBoxOverlay(editor));
  element.querySelector(".vi-viewer")?.after(toolbar);
  const followPlayhead = () => editor.followPlayhead();
  for (const name of ["move", "mode", "paint"]) playhead.addEventListener(name, followPlayhead);
  queue.addEventListener("change", () => editor.setFields({}));
  link.watch("annotation", () => {
    followPlayhead();
    editor.updateSuggestions();
  });
  /** @param {KeyboardEvent} event */
  const commitNudge = ({ key }) => key?.toLowerCase() in NUDGE_DIRECTIONS && editor.commitDraft();
  addEventListener("keyup", commitNudge, { signal: link.signal, capture: true });
  addEventListener("blur", () => editor.commitDraft(), { signal: link.signal });
  // The player is not in its root yet.
  queueMicrotask(() => element.closest(".vi-root")?.toggleAttribute("data-annotating", true));
  usePrefetchedImages(link, playhead);
  queue.resumeEdits();
}

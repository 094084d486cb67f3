// The editable boxes over the picture, and the pointer gestures that draw, move and resize them.
import { clamp, fill, html, percent } from "./dom.js";

/** @import { Box } from "./edit_queue.js" */
/** @import { FrameEditor, Item } from "./frame_editor.js" */

const HANDLES = ["n", "e", "s", "w", "nw", "ne", "se", "sw"];
const DRAG_THRESHOLD_PIXELS = 4;

/**
 * Move the `edges` ("n", "e", "s", "w") of `box`, or without any the whole box, within the frame.
 * @param {Box} box
 * @param {string} edges
 * @param {number[]} offset In the video's pixels.
 * @param {FrameEditor} editor
 * @returns {Box}
 */
export function adjustBox(box, edges, offset, editor) {
  const minSide = editor.queue.annotation.min_side;
  const [[x1, x2], [y1, y2]] = ["we", "ns"].map(([lowEdge, highEdge], axis) => {
    const [length, shift] = [editor.playhead.clip.size[axis], Math.round(offset[axis])];
    const low = clamp(Math.round(box[axis]), 0, length - minSide);
    const high = clamp(Math.round(box[axis + 2]), low + minSide, length);
    if (edges.includes(lowEdge)) return [clamp(low + shift, 0, high - minSide), high];
    if (edges.includes(highEdge)) return [low, clamp(high + shift, low + minSide, length)];
    return [low, high].map((edge) => edge + (edges ? 0 : clamp(shift, -low, length - high)));
  });
  return [x1, y1, x2, y2];
}

/**
 * @param {Item} item
 * @param {boolean} isSelected
 * @param {number[]} size
 * @returns {HTMLElement}
 */
function createItemElement({ track, label, box, isSuggested }, isSelected, [width, height]) {
  const attributes = { "data-track": track, "data-selected": isSelected };
  if (!box) return html("div.vi-absent", attributes, `${track} is absent`);
  const [x1, y1, x2, y2] = box;
  const sides = [x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height].map(percent);
  const style = ["left", "top", "width", "height"].map((name, i) => `${name}:${sides[i]}`);
  const text = [track, label].filter(Boolean).join(" · ") + (isSuggested ? " ?" : "");
  // A small box must stay reachable inside a large one.
  style.push(`z-index:${Math.round(1000 * (1 - ((x2 - x1) * (y2 - y1)) / (width * height)))}`);
  return html(
    "div.vi-box",
    { ...attributes, style: style.join(";"), "data-line": isSuggested ? "dashed" : "solid" },
    html("span", { "data-inside": y1 < 0.06 * height }, text),
    HANDLES.map((edges) => html("i", { "data-edges": edges })),
  );
}

/**
 * @param {FrameEditor} editor
 * @returns {HTMLElement}
 */
export function createBoxOverlay(editor) {
  const element = html("div.vi-editor.vi-overlay");
  /** @type {((event: PointerEvent) => void) | null} */
  let followPointer = null;

  /** @param {PointerEvent} event */
  function getPoint({ clientX, clientY }) {
    const { left, top, width, height } = element.getBoundingClientRect();
    const [frameWidth, frameHeight] = editor.playhead.clip.size;
    return [((clientX - left) / width) * frameWidth, ((clientY - top) / height) * frameHeight];
  }

  /** @param {PointerEvent} start */
  function startDrag(start) {
    editor.playhead.pause();
    if (start.button !== 0 || !editor.isActive) return;
    const target = /** @type {HTMLElement} */ (start.target);
    const track = target.closest("[data-track]")?.getAttribute("data-track");
    const item = start.shiftKey ? undefined : editor.items.find((item) => item.track === track);
    const [x, y] = getPoint(start);
    const { video, frame } = editor;
    element.setPointerCapture(start.pointerId);
    editor.commitDraft();
    if (item) editor.setFields({ selectedTrack: item.track });
    followPointer = (event) => {
      const distance = Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY);
      if (!editor.draft && distance < DRAG_THRESHOLD_PIXELS) return;
      if (editor.video !== video || editor.frame !== frame) return;
      const [x2, y2] = getPoint(event);
      /** @type {Box} */
      const drawn = [Math.min(x, x2), Math.min(y, y2), Math.max(x, x2), Math.max(y, y2)];
      const draft = item?.box
        ? {
            ...item,
            box: adjustBox(item.box, target.dataset.edges ?? "", [x2 - x, y2 - y], editor),
          }
        : editor.createRow(adjustBox(drawn, "", [0, 0], editor));
      const { track, label, box } = draft;
      editor.setFields({ draft: { track, label, box }, selectedTrack: track });
    };
  }

  function drawItems() {
    const { isActive, playhead } = editor;
    const selectedTrack = editor.selected?.track;
    const items = isActive ? editor.items : [];
    const elements = items.map((item) =>
      createItemElement(item, item.track === selectedTrack, playhead.clip.size),
    );
    fill(
      element,
      elements.filter((_, index) => items[index].box),
      html(
        "div.vi-absences",
        {},
        elements.filter((_, index) => !items[index].box),
        isActive && editor.isEmpty && html("div.vi-absent", {}, "Empty frame"),
      ),
    );
    // The stage's own layers show the same boxes whenever these do not.
    element.toggleAttribute("data-active", isActive);
    element.toggleAttribute("data-suggesting", isActive && editor.suggestions !== null);
  }

  element.addEventListener("pointerdown", startDrag);
  element.addEventListener("pointermove", (event) => followPointer?.(event));
  element.addEventListener("lostpointercapture", () => {
    followPointer = null;
    editor.commitDraft();
  });
  element.addEventListener("click", (event) => event.stopPropagation()); // It would start playback.
  editor.addEventListener("change", drawItems);
  return element;
}

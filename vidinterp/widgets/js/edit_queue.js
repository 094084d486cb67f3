// The annotator's edits on their way to the labels file, and the history that undoes them.

/** @import { Link } from "./link.js" */
/** @typedef {[number, number, number, number]} Box x1, y1, x2, y2 in the video's pixels */
/**
 * Without `box` the track is absent, and without `track` the frame is empty.
 * @typedef {{track: string | null, label: string | null, box: Box | null}} Row
 */
/** @typedef {{video: string, frame: number, rows: Row[]}} FrameRows */
/** @typedef {FrameRows & {expected: Row[]}} Edit Replaces the rows `expected` by `rows`. */
/**
 * The trait that widgets/labeling/annotator.py sends.
 * @typedef {object} Annotation
 * @property {string} file
 * @property {string} storage_id Identifies the file and the videos that may be edited.
 * @property {string} video
 * @property {Record<string, Row[]>} frames The rows on disk, by frame index.
 * @property {string[]} classes
 * @property {string | null} video_class
 * @property {number} min_side
 * @property {boolean} has_picks
 * @property {FrameRows} suggestions
 */

/** Emits "change" when an edit is submitted, saved or refused, or the connection changes. */
export class EditQueue extends EventTarget {
  /** @type {Edit[]} */
  pending = [];
  /** @type {Edit[]} */
  history = [];
  /** @type {Edit[]} Resumed edits that failed to be written, which the next page sends again. */
  retained = [];
  /** @type {Edit | null} The last edit that Python refused. */
  refused = null;
  isOffline = false;

  /** @param {Link} link */
  constructor(link) {
    super();
    this.link = link;
    this.storagePrefix = `vidinterp-edits ${this.annotation.storage_id} `;
    for (const name of ["offline", "online"]) {
      link.addEventListener(name, () => {
        this.isOffline = name === "offline";
        this.dispatchEvent(new Event("change"));
      });
    }
  }

  /** @returns {Annotation} */
  get annotation() {
    return this.link.get("annotation");
  }

  /**
   * Return a frame's rows of the shown video, including those that are not saved yet.
   * @param {number} frame
   * @returns {Row[]}
   */
  getRows(frame) {
    const { video, frames } = this.annotation;
    const edit = this.pending.findLast((edit) => edit.video === video && edit.frame === frame);
    return edit?.rows ?? frames[frame] ?? [];
  }

  /**
   * Send `edit`, and resolve to whether it is on disk.
   * @param {Edit} edit
   * @param {{advance?: boolean, isUndo?: boolean, isResumed?: boolean}} options `advance` goes to
   *   the next pick. `isResumed` means that an earlier page left the edit unsaved.
   * @returns {Promise<boolean>}
   */
  async submitEdit(edit, { advance = false, isUndo = false, isResumed = false } = {}) {
    this.refused = null;
    if (!isUndo) this.history.push(edit);
    this.setPending([...this.pending, edit]);
    const request = isResumed
      ? this.link.request("resume", edit)
      : this.link.request("edit", { ...edit, advance }).then(() => true);
    // Null after an error, and false if a resumed edit is invalid or conflicts.
    const isSaved = await request.catch(() => null);
    /** @param {Edit} other */
    const isSameFrame = ({ video, frame }) => video === edit.video && frame === edit.frame;
    if (isSaved) {
      this.retained = this.retained.filter((other) => !isSameFrame(other));
    } else {
      // The page's message bar shows the cause.
      this.refused = edit;
      this.history = this.history.filter((other) => other !== edit);
      // An edit that follows a retained one conflicts only until that one is saved.
      if (isResumed && (isSaved === null || this.retained.some(isSameFrame)))
        this.retained.push(edit);
    }
    this.setPending(this.pending.filter((other) => other !== edit));
    return Boolean(isSaved);
  }

  /** Revert the last edit, and show its frame. */
  undoEdit() {
    const edit = this.history.pop();
    if (!edit) return;
    this.submitEdit({ ...edit, expected: edit.rows, rows: edit.expected }, { isUndo: true });
    this.link.ask("show", { video: edit.video, frame: edit.frame });
  }

  /** Send the edits that an earlier page left unsaved. One that is on disk changes nothing. */
  resumeEdits() {
    try {
      for (const key of Object.keys(localStorage)) {
        if (!key.startsWith(this.storagePrefix)) continue;
        const edits = JSON.parse(localStorage[key]);
        localStorage.removeItem(key); // `submitEdit` stores each under this page's key.
        for (const edit of edits) this.submitEdit(edit, { isResumed: true });
      }
    } catch {
      // The browser's settings forbid local storage.
    }
  }

  /** @param {Edit[]} edits */
  setPending(edits) {
    this.pending = edits;
    const key = this.storagePrefix + this.link.viewer;
    const unsaved = [...this.retained, ...edits];
    try {
      if (unsaved.length) localStorage.setItem(key, JSON.stringify(unsaved));
      else localStorage.removeItem(key);
    } catch {
      // The edits still wait in memory.
    }
    this.dispatchEvent(new Event("change"));
  }
}

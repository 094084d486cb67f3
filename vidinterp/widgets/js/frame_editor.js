// The boxes of the frame on screen: the saved ones, the suggested ones, and the operations on them.

/** @import { Box, EditQueue, FrameRows, Row } from "./edit_queue.js" */
/** @import { Playhead } from "./playhead.js" */
/** @typedef {Row & {isSuggested?: boolean}} Item */

const SAME_ACTOR_IOU = 0.1;

/**
 * @param {Box} a
 * @param {Box} b
 * @returns {number}
 */
function computeIou(a, b) {
  const width = Math.max(0, Math.min(a[2], b[2]) - Math.max(a[0], b[0]));
  const height = Math.max(0, Math.min(a[3], b[3]) - Math.max(a[1], b[1]));
  const [areaA, areaB] = [a, b].map(([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1));
  return (width * height) / (areaA + areaB - width * height);
}

/** Emits "change" when there is something else to draw. */
export class FrameEditor extends EventTarget {
  video = "";
  frame = -1;
  /** @type {Row[] | null} Null until Python has sent them. */
  suggestions = null;
  /** @type {Set<string | null>} The tracks whose suggestions were rejected on this frame. */
  dismissedTracks = new Set();
  /** @type {string | null} */
  selectedTrack = null;
  /** @type {Row | null} The box that is being dragged or nudged, and is not submitted yet. */
  draft = null;
  /** @type {string | null} */
  lastClass = null;
  hasEdits = false;
  isAdvancing = false;
  isFetching = false;

  /**
   * @param {EditQueue} queue
   * @param {Playhead} playhead
   * @param {() => boolean} isPainted Whether the picture shows the playhead's frame.
   */
  constructor(queue, playhead, isPainted) {
    super();
    this.queue = queue;
    this.playhead = playhead;
    this.isPainted = isPainted;
  }

  /** Only a frame that the annotator can see may be edited. */
  get isActive() {
    const { clip, playing } = this.playhead;
    const isShown = clip.video === this.video && this.queue.annotation.video === this.video;
    return isShown && !playing && this.isPainted();
  }

  get rows() {
    return this.queue.getRows(this.frame);
  }

  get isEmpty() {
    return this.rows.some((row) => row.track === null);
  }

  /** @returns {Item[]} The frame's rows and the open suggestions, by track. */
  get items() {
    const rows = this.rows.filter((row) => row.track !== null);
    const suggestions = (this.isEmpty ? [] : (this.suggestions ?? []))
      .filter(({ track }) => !this.dismissedTracks.has(track))
      .map((row) => ({ ...row, isSuggested: true }));
    const items = [...suggestions, ...rows, ...(this.draft ? [this.draft] : [])];
    return [...new Map(items.map((item) => [item.track, item])).values()];
  }

  /** @returns {Item | undefined} */
  get selected() {
    const { items } = this;
    return items.find(({ track }) => track === this.selectedTrack) ?? items[0];
  }

  /** @returns {Map<string | null, string | null>} The class of each track of the video. */
  get trackClasses() {
    const rows = Object.values(this.queue.annotation.frames).flat();
    return new Map(rows.filter((row) => row.track).map((row) => [row.track, row.label]));
  }

  /** Follow the playhead. Call this whenever it moves or Python sends a new state. */
  followPlayhead() {
    const { frame, clip } = this.playhead;
    if (clip.video !== this.video || frame !== this.frame) {
      this.commitDraft();
      Object.assign(this, { video: clip.video, frame, suggestions: null, hasEdits: false });
      this.dismissedTracks.clear();
    }
    if (!this.suggestions) this.updateSuggestions();
    this.dispatchEvent(new Event("change"));
  }

  /** Take the suggestions that came with the state, or else ask for those of this frame. */
  async updateSuggestions() {
    const { link, annotation } = this.queue;
    // A labeled frame gets no detections, but its other actors may still wait to be accepted.
    const isFrozen = () => this.hasEdits && this.suggestions && this.rows.length;
    /** @param {FrameRows} reply */
    const isCurrent = (reply) => reply.video === this.video && reply.frame === this.frame;
    let reply = annotation.suggestions;
    if (isFrozen()) return;
    if (!isCurrent(reply)) {
      if (this.isFetching || this.playhead.playing || annotation.video !== this.video) return;
      this.isFetching = true;
      const location = { video: this.video, frame: this.frame };
      reply = await link.request("suggest", location).catch(() => ({ ...location, rows: [] }));
      this.isFetching = false;
    }
    if (isCurrent(reply) && !isFrozen()) this.suggestions = reply.rows;
    this.followPlayhead();
  }

  /** @param {Partial<FrameEditor>} fields */
  setFields(fields) {
    Object.assign(this, fields);
    this.dispatchEvent(new Event("change"));
  }

  /**
   * Create the row of a new box. It continues the track that it most likely shows.
   * @param {Box} box
   * @param {boolean} isPlaced Whether the box is where the actor is.
   * @returns {Row}
   */
  createRow(box, isPlaced = true) {
    const open = (this.suggestions ?? []).filter(({ track }) => !this.dismissedTracks.has(track));
    const { trackClasses } = this;
    const overlapping = (isPlaced ? (this.suggestions ?? []) : [])
      .filter(({ track }) => !this.rows.some((row) => row.track === track))
      .map((row) => ({ row, iou: row.box ? computeIou(row.box, box) : 0 }))
      .filter(({ iou }) => iou > SAME_ACTOR_IOU)
      .sort((a, b) => b.iou - a.iou)[0]?.row;
    const boxes = [...(this.isEmpty ? [] : open), ...this.rows].filter((row) => row.box);
    const taken = new Set(boxes.map(({ track }) => track));
    const onlyTrack = trackClasses.size === 1 ? [...trackClasses.keys()] : [];
    let index = 0;
    while (taken.has(`${index}`) || trackClasses.has(`${index}`)) index++;
    const free = [...this.dismissedTracks, ...onlyTrack].find((track) => !taken.has(track));
    const track = overlapping?.track ?? free ?? `${index}`;
    const label = overlapping?.label ?? trackClasses.get(track);
    return { track, label: label ?? this.queue.annotation.video_class ?? this.lastClass, box };
  }

  /**
   * @param {Row[]} rows The new rows of the frame.
   * @param {boolean} advance
   */
  async saveRows(rows, advance = false) {
    const { video, frame, trackClasses } = this;
    // The file gives a row without a class that of its track.
    const filled = rows.map(({ track, label, box }) => ({
      track,
      label: label ?? trackClasses.get(track) ?? null,
      box,
    }));
    this.hasEdits = true;
    await this.queue.submitEdit({ video, frame, expected: this.rows, rows: filled }, { advance });
  }

  /**
   * Save `row` in place of the row or suggestion of `oldTrack`, and select it.
   * @param {Row} row
   * @param {string | null} oldTrack
   */
  saveRow(row, oldTrack = row.track) {
    const others = this.rows.filter(({ track }) => track !== null && track !== oldTrack);
    if (oldTrack !== row.track) this.dismissedTracks.add(oldTrack);
    this.selectedTrack = row.track;
    this.saveRows([...others, row]);
  }

  commitDraft() {
    const { draft } = this;
    this.draft = null;
    if (draft && this.video === this.queue.annotation.video) this.saveRow(draft);
  }

  /** @param {Partial<Row>} fields */
  changeSelected(fields) {
    const { selected } = this;
    if (selected) this.saveRow({ ...selected, ...fields }, selected.track);
  }

  deleteSelected() {
    const { selected } = this;
    if (selected) this.dismissedTracks.add(selected.track);
    if (selected?.isSuggested) this.dispatchEvent(new Event("change"));
    else if (this.rows.length)
      this.saveRows(this.rows.filter(({ track }) => track !== (selected?.track ?? null)));
  }

  /** @param {number} step 1 or -1 */
  selectNext(step) {
    const tracks = this.items.map(({ track }) => track);
    const index = tracks.indexOf(this.selected?.track ?? null) + step;
    this.setFields({ selectedTrack: tracks.at(index % tracks.length) ?? null });
  }

  /**
   * Save what the picture shows. Return false if it shows no box and no label.
   * @param {boolean} advance Whether to go to the next pick afterwards.
   * @returns {boolean}
   */
  acceptFrame(advance) {
    if (this.isAdvancing) return true;
    const { items, rows, trackClasses } = this;
    // Without an absent row, a rejected track would be interpolated through this frame.
    const absent = (this.isEmpty ? [] : (this.suggestions ?? []))
      .filter(({ track }) => trackClasses.has(track) && !items.some((item) => item.track === track))
      .map((row) => ({ ...row, box: null }));
    if (!items.length && !rows.length) return false;
    const isChanged = absent.length || items.some((item) => item.isSuggested);
    if (!isChanged && !advance) return true;
    this.isAdvancing = true;
    const done = isChanged ? this.saveRows([...items, ...absent], advance) : this.goToNextPick();
    done.finally(() => this.setFields({ isAdvancing: false }));
    return true;
  }

  /** Leave the frame once its pending edits are saved, so that a refusal is seen in context. */
  async goToNextPick() {
    const { queue } = this;
    while (queue.pending.length)
      await new Promise((resolve) => queue.addEventListener("change", resolve, { once: true }));
    if (!queue.refused) await queue.link.request("next").catch(() => {});
  }
}

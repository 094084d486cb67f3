// The picture, with its heat map, boxes and masks. Overlays belong to the frame that is painted.
import { fill, html, percent, svg, tint } from "./dom.js";
import { legendEntry } from "./lanes.js";
import { paint } from "./pictures.js";

const CROP = { name: "Model's crop", color: "text", line: "dotted" };

function boxElement([x1, y1, x2, y2], [width, height], layer, label) {
  const place = {
    left: x1 / width,
    top: y1 / height,
    width: (x2 - x1) / width,
    height: (y2 - y1) / height,
  };
  const style = Object.entries(place)
    .map(([side, share]) => `${side}:${percent(share)};`)
    .join("");
  const attributes = {
    style: style + tint(layer.color),
    "data-line": layer.line,
    "data-layer": layer.name,
  };
  return html(
    "div.vi-box",
    attributes,
    label && html("span", { "data-inside": place.top < 0.06 }, label),
  );
}

/** The outline tells the layer, as a box's does. The wash and the number tell the object. */
function maskElement({ object, path, top: [x, y] }, { name, color, line, size: [width, height] }) {
  const hue = `--object:oklch(0.78 0.15 ${110 + 137.5 * object})`;
  const place = `left:${percent(x / width)};top:${percent(y / height)}`;
  const viewBox = `-0.5 -0.5 ${width} ${height}`;
  return html(
    "div.vi-mask",
    { style: `${tint(color)};${hue}`, "data-line": line, "data-layer": name },
    svg("svg", { viewBox, preserveAspectRatio: "none" }, svg("path", { d: path })),
    line !== "thin" && html("span", { style: place, "data-inside": y < 0.06 * height }, object),
  );
}

/** For each frame, functions that make its elements from the picture's size. */
function shapesByFrame(layers) {
  const frames = new Map();
  const add = (frame, make) => frames.set(frame, [...(frames.get(frame) ?? []), make]);
  for (const layer of layers) {
    layer.frames?.forEach((frame, i) =>
      add(frame, (size) => boxElement(layer.corners[i], size, layer, layer.labels?.[i])),
    );
    for (const { start, stop, outlines } of layer.masks ?? []) {
      const make = () => outlines.map((outline) => maskElement(outline, layer));
      for (let frame = start; frame < stop; frame++) add(frame, make);
    }
  }
  return frames;
}

export function createStage(link, playhead) {
  const { pictures } = playhead;
  const picture = html("canvas.vi-frame", { role: "img", "aria-label": "The current frame" });
  const heat = html("canvas.vi-heat.vi-overlay");
  const crop = html("div.vi-overlay");
  const boxes = html("div.vi-boxes.vi-overlay");
  const screen = html(
    "div.vi-screen",
    { onclick: () => playhead.toggle() },
    picture,
    heat,
    crop,
    boxes,
  );
  const legend = html("div.vi-stage-legend.vi-overlay");
  const notice = html("div.vi-notice", { role: "status" });
  const stage = html("div.vi-stage", {}, screen, legend, notice, html("div.vi-spinner"));
  let indexed = new Map();
  let painted = null;

  const cropped = () => playhead.clip.region?.some((edge) => edge > 0 && edge < 1);

  function drawBoxes() {
    const shapes = indexed.get(painted)?.map((make) => make(playhead.clip.size));
    fill(boxes, shapes);
  }

  function drawLegend() {
    const { heat: caption, playable } = playhead.clip;
    const entry = ({ name, color, line }) => legendEntry({ name, color, style: line });
    const heated = caption && { name: caption, color: "heat", line: "heat" };
    const layers = playable ? [heated, cropped() && CROP, ...link.get("boxes")] : [];
    fill(legend, layers.filter(Boolean).map(entry));
  }

  function draw() {
    const images = pictures.images(playhead.frame);
    stage.toggleAttribute("data-waiting", !images && playhead.clip.playable);
    if (images && painted !== playhead.frame) show(playhead.frame, images);
  }

  function show(frame, images) {
    paint(picture, images[0]);
    heat.hidden = !images[1];
    if (images[1]) paint(heat, images[1]);
    picture.dataset.frame = painted = frame;
    drawBoxes();
    playhead.dispatchEvent(new Event("paint"));
  }

  // A drag can outrun the decoder. Showing what did arrive keeps the picture moving with it.
  async function showNearer({ detail: [frame] }) {
    const { key } = pictures;
    const nearer = () =>
      key === pictures.key &&
      !pictures.files.has(playhead.frame) &&
      painted !== null &&
      Math.abs(frame - playhead.frame) < Math.abs(painted - playhead.frame);
    if (!nearer()) return;
    const images = await pictures.createBitmaps(frame);
    if (nearer()) show(frame, images);
    images.forEach((image) => image.close());
  }

  link.watch("clip", (clip) => {
    painted = null;
    delete picture.dataset.frame;
    screen.hidden = !clip.playable;
    screen.style.setProperty("--aspect", clip.size[0] / clip.size[1]);
    fill(crop, cropped() && boxElement(clip.region, [1, 1], CROP));
    fill(notice, clip.notice).hidden = !clip.notice;
    drawLegend();
    draw();
  });
  link.watch("boxes", (layers) => {
    indexed = shapesByFrame(layers);
    drawLegend();
    drawBoxes();
  });
  playhead.addEventListener("move", draw);
  pictures.addEventListener("decoded", draw);
  pictures.addEventListener("arrived", showNearer);
  return stage;
}

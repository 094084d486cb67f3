// The panel beside the picture: facts about the stretch of video that the playhead is in.
import { fill, html, percent, tint } from "./dom.js";
import { legendEntry } from "./lanes.js";

export const cardAt = (cards, frame) =>
  cards.find((card) => card.until === null || card.until >= frame) ?? null;

export const badge = ({ text, color }) =>
  html("span.vi-badge", { style: tint(color), title: text }, text);

function bar({ name, value, text, color, note, heading }) {
  return html(
    "div.vi-bar",
    { style: tint(color), title: `${name} ${note}`.trim() },
    heading && legendEntry({ name: heading, color }),
    html("span.vi-name", {}, name),
    note && html("span.vi-note.vi-name", {}, note),
    html("span.vi-value", {}, text),
    html("i", {}, html("i", { style: `width:${percent(value)}` })),
  );
}

const fact = ([name, text]) =>
  html(
    "div.vi-fact",
    { title: text },
    html("span.vi-muted", {}, name),
    html("span.vi-name", {}, text),
  );

export function createInspector(link, playhead, thumbnails) {
  const element = html("div.vi-inspector");
  let shown;

  function seenFrames(frames) {
    const canvases = thumbnails.canvases("seen", frames);
    const tiles = frames.map((frame, i) =>
      html("div", { title: `Frame ${frame}` }, canvases[i], html("span", {}, frame)),
    );
    return [
      html("h4", {}, "What the model saw"),
      html("div.vi-seen-frames", { "data-many": frames.length > 8 }, tiles),
    ];
  }

  function update() {
    const card = cardAt(link.get("cards"), playhead.frame);
    if (card === shown) return;
    shown = card;
    element.hidden = !card;
    if (!card) return;
    fill(
      element,
      html("div.vi-card-title", {}, html("h3", {}, card.title), card.badge && badge(card.badge)),
      html("div.vi-muted", {}, card.subtitle),
      card.bars.map(bar),
      html("div.vi-facts", {}, card.facts.map(fact)),
      card.text && html("p", {}, card.text),
      card.seen && seenFrames(card.seen),
    );
  }

  link.watch("cards", update);
  link.watch("clip", () => {
    shown = undefined;
    update();
  });
  playhead.addEventListener("move", update);
  return element;
}

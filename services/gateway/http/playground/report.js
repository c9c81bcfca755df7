// The report under an answer: where its time went, and where each tile's embeddings came from.

import { element } from "./dom.js";
import { preview } from "./media.js";

const STAGES = {
  render: "Reading the request, the chat template and tokenizing",
  queue: "Waiting for the engine",
  encode: "Waiting for the embeddings of media",
  prefill: "Reading the prompt, up to the first token",
  decode: "Writing the rest of the answer",
};
const SOURCES = {
  encoded: "Went through the tower for this answer",
  cached: "Came from the embedding cache",
  prefix: "Covered by the LLM's prefix cache",
};

/** `items` maps each origin, such as "messages[0].content[1]", to the conversation's item there. */
export function report({ timings, media }, usage, items) {
  const figures = media.map((details) => figure(details, items.get(details.origin)));
  return element(
    "section",
    { className: "report", ariaLabel: "Time and tiles" },
    totals(timings, usage),
    element("div", { className: "bar" }, ...Object.keys(STAGES).map((stage) => segment(stage, timings[stage]))),
    element("ul", { className: "stages" }, ...Object.keys(STAGES).map((stage) => legend(stage, timings[stage]))),
    element("div", { className: "figures" }, ...figures),
  );
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  return seconds < 1 ? `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(2)} s`;
}

function totals(timings, usage) {
  const total = Object.keys(STAGES).reduce((sum, stage) => sum + timings[stage], 0);
  const cached = usage.prompt_tokens_details.cached_tokens.toLocaleString("en");
  const facts = [
    `${count(usage.prompt_tokens, "prompt token")}, ${cached} from the prefix cache`,
    count(usage.completion_tokens, "answer token"),
  ];
  if (usage.completion_tokens > 1 && timings.decode > 0) {
    facts.push(`${((usage.completion_tokens - 1) / timings.decode).toFixed(1)} tokens/s`);
  }
  const spans = facts.map((fact) => element("span", {}, fact));
  return element("p", { className: "totals" }, element("strong", {}, duration(total)), ...spans);
}

function segment(stage, seconds) {
  const part = element("span", { className: stage, title: `${stage} ${duration(seconds)}`, hidden: !seconds });
  part.style.flexGrow = seconds * 1e6; // Factors that add up to less than 1 would not fill the bar.
  return part;
}

function legend(stage, seconds) {
  const time = element("b", {}, duration(seconds));
  return element("li", { className: `key ${stage}`, title: STAGES[stage] }, `${stage} `, time);
}

function figure(details, item) {
  const { encoded_tiles: encoded, cached_tiles: cached, rows, columns } = details;
  const source = (tile) => (encoded.includes(tile) ? "encoded" : cached.includes(tile) ? "cached" : "prefix");
  const cells = rows ? Array.from({ length: rows * columns }, (_, cell) => details.first_cell + cell) : [0];
  const fetched = [...encoded, ...cached];
  // The prefix cache covers an item from its start, so tile 0 tells whether it covered any.
  const keys = [
    ["encoded", encoded.length && `${count(encoded.length, "tile")} encoded`],
    ["cached", cached.length && `${count(cached.length, "tile")} cached`],
    ["prefix", source(0) === "prefix" && `${fetched.length ? "the rest" : "all"} in the prefix cache`],
  ].flatMap(([name, text]) => (text ? element("li", { className: `key ${name}`, title: SOURCES[name] }, text) : []));
  const caption = element(
    "figcaption",
    {},
    element("span", { className: "name" }, details.page ? `${item.name}, page ${details.page}` : item.name),
    element("span", {}, sizes(details)),
    element("ul", {}, ...keys),
  );
  if (details.modality !== "image") return element("figure", {}, caption);
  const overviews = fetched.filter((tile) => !cells.includes(tile));
  caption.append(...overviews.map((tile) => frame("overview", details, item, [cell(source(tile), "overview")], 1)));
  const tiles = frame("tiles", details, item, cells.map((tile) => cell(source(tile), source(tile))), columns || 1);
  return element("figure", { className: fetched.length ? "" : "small" }, tiles, caption);
}

function sizes({ width, height, resized, cropped, tokens }) {
  const steps = [{ width, height }, resized, cropped].filter((size) => size?.width);
  const path = [...new Set(steps.map((size) => `${size.width}×${size.height}`))].join(" → ");
  return [path, count(tokens, "token")].filter(Boolean).join(", ");
}

function cell(source, label) {
  return element("div", { className: `cell ${source}`, title: SOURCES[source] }, element("span", {}, label));
}

/** The image, under a grid that covers the part of it that the model sees. */
function frame(className, { width, height, resized, cropped }, item, cells, columns) {
  const grid = element("div", { className: "grid" }, ...cells);
  grid.style.setProperty("--columns", columns);
  if (cropped) {
    const margin = (side) => `${Math.max(0, 50 - (50 * cropped[side]) / resized[side])}%`;
    grid.style.inset = `${margin("height")} ${margin("width")}`;
  }
  const framed = element("div", { className: `frame ${className}` }, preview(item), grid);
  framed.style.setProperty("--shape", Math.min(Math.max(width / height, 1 / 4), 4)); // A thin strip is stretched.
  return framed;
}

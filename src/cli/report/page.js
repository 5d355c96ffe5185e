"use strict";
// A point is [step, tokens, mean], followed by [least, most] if it stands for values that differ.
// Names come from users, so they only ever enter the page as text nodes.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const COLOURS = ["#2f7ed8", "#e8710a", "#1a9e77", "#d6457f", "#8a63d2", "#b59a00", "#17a2b8", "#8c6d5c"];

const exponential = (value) => (value === 0 ? "0" : Number(value.toPrecision(4)).toExponential());
const plain = (value) => {
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? exponential(value) : String(Number(value.toPrecision(5)));
};
const unitOf = (value, base, units) =>
  Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(Math.abs(value)) / Math.log(base) + 1e-9)));
const scaled = (base, units) => (value) => {
  const unit = unitOf(value, base, units);
  return Number((value / base ** unit).toPrecision(4)) + units[unit];
};
const BYTE_UNITS = [" B", " KiB", " MiB", " GiB", " TiB"];
const count = scaled(1000, ["", "k", "M", "B", "T"]);
const bytes = scaled(1024, BYTE_UNITS);
const percent = (value) => plain(Number((100 * value).toPrecision(3))) + "%";
const whole = (value) => value.toLocaleString("en-US");

// Returns the shortest ends of the paths that tell them apart.
function shortNames(paths) {
  const ending = (path, parts) => path.split("/").slice(-parts).join("/");
  let parts = 1;
  while (new Set(paths.map((path) => ending(path, parts))).size < new Set(paths).size) parts++;
  return paths.map((path) => ending(path, parts));
}

// A source's curves are named valid/METRIC/SOURCE. Those of a lone source repeat the overall ones.
const FIELDS = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
const SOURCES = FIELDS.filter((field) => field.startsWith("valid/loss/")).map((field) => field.slice("valid/loss/".length));
const sourceCharts = (SOURCES.length > 1 ? shortNames(SOURCES) : []).flatMap((name, i) => [
  { title: `Validation loss of ${name}`, fields: [`valid/loss/${SOURCES[i]}`], mayBeLog: true },
  { title: `Accuracy on ${name}`, fields: [`valid/accuracy/${SOURCES[i]}`, `valid/accuracy_norm/${SOURCES[i]}`],
    second: "normalised by length", format: percent },
]);

const CHARTS = [
  { title: "Loss", fields: ["loss", "valid_loss"], second: "validation", mayBeLog: true, noisy: true },
  { title: "Validation loss", fields: ["valid_loss"], mayBeLog: true },
  { title: "Validation accuracy", fields: ["valid_accuracy", "valid_accuracy_norm"], second: "normalised by length", format: percent },
  { title: "Reward margin", fields: ["reward_margin", "valid_reward_margin"], second: "validation", noisy: true },
  { title: "Reward accuracy", fields: ["reward_accuracy", "valid_reward_accuracy"], second: "validation", format: percent, noisy: true },
  ...sourceCharts,
  { title: "Gradient norm", fields: ["grad_norm"], mayBeLog: true, noisy: true },
  { title: "Learning rate", fields: ["lr"], format: exponential, fromZero: true },
  { title: "Tokens per second", fields: ["tokens_per_s"], format: count, fromZero: true, noisy: true },
  { title: "TFLOP/s per rank", fields: ["tflops"], fromZero: true, noisy: true },
  { title: "Model FLOPs utilisation", fields: ["mfu"], format: percent, fromZero: true, noisy: true },
  { title: "Peak device memory", fields: ["device_bytes", "host_bytes"], second: "host", format: bytes, fromZero: true },
  { title: "Load of the busiest expert", fields: ["expert_load_max"], noisy: true },
  { title: "Balance loss", fields: ["balance_loss"], noisy: true },
  { title: "Z-loss", fields: ["z_loss"], noisy: true },
  { title: "Epochs", fields: ["epoch"], fromZero: true },
  { title: "Loss scale", fields: ["loss_scale"], fromZero: true },
  { title: "Seconds lost to a checkpoint", fields: ["checkpoint_stall_s"], fromZero: true },
].filter((chart) => runs.some((run) => chart.fields.some((field) => run.curves[field])));
// A metric that is not listed above gets a plain chart under its own name.
for (const field of FIELDS) {
  const isDrawn = field === "tokens" || field.startsWith("valid/") || CHARTS.some((chart) => chart.fields.includes(field));
  if (!isDrawn) CHARTS.push({ title: field, fields: [field], noisy: !field.startsWith("valid_") });
}

// A metric by layer is a heat map for each run, with the embedding at the bottom and the head on top.
const LAYER_TITLES = { layer_grad_norm: "Gradient norm", layer_weight_norm: "Weight norm", layer_update_norm: "Update norm" };
const LAYER_MAPS = runs.flatMap((run) =>
  Object.entries(run.layers).map(([field, layers]) => ({ run, layers, title: `${LAYER_TITLES[field]} by layer` })));

let zoom = null;
const axis = () => byId("across").selectedIndex;
const least = (point) => point[3] ?? point[2];
const most = (point) => point[4] ?? point[2];
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const nearest = (points, index, at) =>
  points.reduce((a, b) => (Math.abs(b[index] - at) < Math.abs(a[index] - at) ? b : a));

function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const node = parent.appendChild(document.createElementNS(space, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function addRow(table, tag, cells) {
  const row = add(table, "tr");
  return cells.map((text) => add(row, tag, {}, text));
}

function nameRuns() {
  const names = shortNames(runs.map((run) => run.path));
  runs.forEach((run, i) => {
    const colour = COLOURS[i] ?? `hsl(${i * 137.5} 55% 50%)`;
    Object.assign(run, { name: names[i], colour, shown: true });
  });
  document.title = "weft: " + runs.map((run) => run.name).join(", ");
}

function listRuns() {
  const table = byId("runs");
  addRow(table, "th", ["Run", "Steps", "Tokens", "Last loss", "Best validation loss",
                       "Median tokens/s", "Peak device memory", "Restarts"]);
  for (const run of runs) {
    const figure = (field, pick, format) => (run.curves[field] ? format(pick(run.curves[field])) : "–");
    const median = ({ points }) => points.map((p) => p[2]).sort((a, b) => a - b)[points.length >> 1];
    const [first] = addRow(table, "td", [
      "",
      whole(run.steps),
      figure("tokens", (curve) => curve.last, count),
      figure("loss", (curve) => curve.last, plain),
      figure("valid_loss", (curve) => smallest(curve.points.map(least)), plain),
      figure("tokens_per_s", median, count),
      figure("device_bytes", (curve) => largest(curve.points.map(most)), bytes),
      whole(run.restarts.length),
    ]);
    const label = add(first, "label", { title: run.path });
    const box = add(label, "input", { type: "checkbox", checked: "", style: `accent-color: ${run.colour}` });
    label.append(" ", run.name);
    box.onchange = () => {
      run.shown = box.checked;
      drawCharts();
    };
  }
}

function listSettings() {
  const known = runs.filter((run) => Object.keys(run.settings).length > 0);
  const values = (key) => known.map((run) => run.settings[key]?.join("\n") ?? "–");
  const keys = [...new Set(known.flatMap((run) => Object.keys(run.settings)))].filter(
    (key) => known.length === 1 || (key !== "run.dir" && new Set(values(key)).size > 1));
  const table = byId("settings");
  table.parentNode.hidden = keys.length === 0;
  table.previousSibling.textContent = known.length === 1 ? "Settings" : "Settings that differ";
  addRow(table, "th", ["Key", ...known.map((run) => run.name)]);
  for (const key of keys) addRow(table, "td", [key, ...values(key)]);
}

// Returns about `wanted` round multiples of `unit`, at least `finest` apart.
function linearTicks(low, high, wanted, { unit = 1, finest = 0 } = {}) {
  const rough = Math.max((high - low) / wanted, finest) / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, wanted) {
  const decades = Math.log10(high / low);
  if (decades < 1) return linearTicks(low, high, wanted);
  const powers = linearTicks(Math.floor(Math.log10(low)), Math.log10(high), wanted, { finest: 1 });
  return powers
    .flatMap((power) => (decades < 3 ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power))
    .filter((tick) => tick >= low && tick <= high);
}

// Returns a top for the axis that leaves out the highest 5% of the values, where the first steps
// and the spikes lie, and adds some room.
function usualMost(points) {
  const values = points.map(most).sort((a, b) => a - b);
  const usual = values[Math.floor(0.95 * values.length)];
  return Math.min(values.at(-1), usual + 0.2 * (usual - values[0]));
}

function valueRange(chart, points, log) {
  const lows = points.map(least).filter((value) => !log || value > 0);
  const low = chart.fromZero ? 0 : smallest(lows);
  const high = !chart.fromZero && byId("usual").checked ? usualMost(points) : largest(points.map(most));
  if (!(low <= high)) return [0.1, 1];
  if (log) return [low / 1.05, high * 1.05];
  const margin = 0.05 * (high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1);
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

// Joins neighbours until a point has about two pixels, so that noise reads as a band.
function thin(points, span, pixels) {
  const columns = new Map();
  for (const point of points) {
    const column = Math.floor((point[axis()] / span) * (pixels / 2));
    if (!columns.has(column)) columns.set(column, []);
    columns.get(column).push(point);
  }
  return [...columns.values()].map((group) => [
    ...[0, 1, 2].map((i) => group.reduce((sum, point) => sum + point[i], 0) / group.length),
    smallest(group.map(least)),
    largest(group.map(most)),
  ]);
}

// Replaces each value by the mean of those within `reach` steps. Near the start the window narrows
// on both sides, because a steep first descent would otherwise be drawn too low.
function smooth(points, reach) {
  const sums = [0];
  for (const point of points) sums.push(sums.at(-1) + point[2]);
  let [from, to] = [0, 0];
  return points.map(([step, tokens]) => {
    const side = Math.min(reach, step - points[0][0]);
    while (points[from][0] < step - side) from++;
    while (to < points.length && points[to][0] <= step + side) to++;
    return [step, tokens, (sums[to] - sums[from]) / (to - from)];
  });
}

function drawSeries(svg, { run, points, second }, x, y) {
  const line = (list, value) =>
    list.map((point) => `${x(point[axis()]).toFixed(1)},${y(value(point)).toFixed(1)}`).join(" ");
  if (points.some((point) => least(point) !== most(point))) {
    const outline = line(points, most) + " " + line([...points].reverse(), least);
    add(svg, "polygon", { class: "band", fill: run.colour, stroke: run.colour, points: outline });
  }
  add(svg, "polyline", { class: second ? "curve second" : "curve", stroke: run.colour,
                         points: line(points, (point) => point[2]) });
  const length = x(points.at(-1)[axis()]) - x(points[0][axis()]);
  const dotsStandApart = points.length <= 40 && length >= 8 * (points.length - 1);
  for (const point of dotsStandApart ? points : []) {
    add(svg, "circle", { cx: x(point[axis()]), cy: y(point[2]), r: 2.5, stroke: run.colour,
                         fill: second ? "var(--card)" : run.colour });
  }
}

// Marks restarts with lines across the chart, or with ticks on its axis if so many lines would hide
// the curves.
function drawRestarts(svg, shown, frame, x) {
  const marks = shown.flatMap((run) => {
    const inTokens = (step) => {
      const point = nearest(run.curves.tokens?.points ?? [[1, 0]], 0, step);
      return point[1] * (step / point[0]);
    };
    return (axis() ? run.restarts.map(inTokens) : run.restarts).map((at) => [x(at), run.colour]);
  }).filter(([at]) => at >= frame.left && at <= frame.right);
  const crowded = marks.length > (frame.right - frame.left) / 60;
  for (const [at, stroke] of marks) {
    add(svg, "line", { class: crowded ? "restart crowded" : "restart", stroke, x1: at, x2: at,
                       y1: crowded ? frame.bottom + 5 : frame.top, y2: frame.bottom });
  }
}

function showTip(event, chart, series, at) {
  const tip = byId("tip");
  tip.replaceChildren();
  for (const { run, points, smoothed, second } of series) {
    const point = nearest(points, axis(), at);
    const row = add(tip, "div");
    add(row, "span", { style: `color: ${run.colour}` }, second ? "○ " : "● ");
    add(row, "b", {}, (chart.format ?? plain)(point[2]));
    if (smoothed) row.append(` (smoothed ${(chart.format ?? plain)(nearest(smoothed, axis(), at)[2])})`);
    row.append(` ${run.name}${second ? ", " + chart.second : ""}, step ${whole(Math.round(point[0]))}`);
  }
  tip.hidden = series.length === 0;
  const flip = event.clientX + tip.offsetWidth + 30 > innerWidth;
  tip.style.left = Math.max(0, event.clientX + (flip ? -tip.offsetWidth - 14 : 14)) + "px";
  tip.style.top = Math.min(event.clientY + 14, innerHeight - tip.offsetHeight) + "px";
}

function followPointer(chart, series, frame, positionAt) {
  const { svg } = chart;
  const cursor = add(svg, "rect", { class: "cursor", y: frame.top, height: frame.bottom - frame.top });
  const pixel = (event) =>
    Math.max(frame.left, Math.min(frame.right, event.clientX - svg.getBoundingClientRect().left));
  let pressed = null;
  svg.onpointerdown = (event) => {
    pressed = pixel(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    const now = pixel(event);
    cursor.setAttribute("x", Math.min(now, pressed ?? now));
    cursor.setAttribute("width", Math.abs(now - (pressed ?? now)) + 1);
    showTip(event, chart, series, positionAt(now));
  };
  svg.onpointerup = (event) => {
    const ends = [pressed ?? pixel(event), pixel(event)].sort((a, b) => a - b);
    pressed = null;
    if (ends[1] - ends[0] > 5) setZoom(ends.map(positionAt));
  };
  svg.onpointerleave = () => {
    cursor.setAttribute("width", 0);
    byId("tip").hidden = true;
  };
  svg.ondblclick = () => setZoom(null);
}

function drawChart(chart, shown, [first, last]) {
  const { svg } = chart;
  svg.replaceChildren();
  const frame = { left: 58, right: svg.clientWidth - 14, top: 8, bottom: svg.clientHeight - 22 };
  const width = frame.right - frame.left;
  const inView = (position) => position >= first && position <= last;
  const visible = (points) => thin(points.filter((point) => inView(point[axis()])), last - first, width);
  // All runs are smoothed over the same number of steps, at most a fifth of the longest.
  const reach = Math.floor(0.1 * (byId("smoothing").value / 100) ** 2 * largest(runs.map((run) => run.steps)));
  const series = shown
    .flatMap((run) => chart.fields.map((field, i) => {
      const all = run.curves[field]?.points ?? [];
      const smoothed = chart.noisy && i === 0 && reach > 0 && visible(smooth(all, reach)).map((point) => point.slice(0, 3));
      return { run, points: visible(all), smoothed, second: i > 0 };
    }))
    .filter(({ points }) => points.length > 0);

  const log = chart.mayBeLog && byId("logarithmic").checked;
  const [low, high] = valueRange(chart, series.flatMap(({ points }) => points), log);
  const warp = log ? (value) => Math.log(Math.max(value, low)) : (value) => value;
  const x = (position) => frame.left + ((position - first) / (last - first)) * width;
  const y = (value) =>
    frame.bottom - ((warp(value) - warp(low)) / (warp(high) - warp(low))) * (frame.bottom - frame.top);

  const unit = chart.format === bytes ? 1024 ** unitOf(high, 1024, BYTE_UNITS) : 1;
  for (const tick of (log ? logTicks : linearTicks)(low, high, svg.clientHeight / 36, { unit })) {
    add(svg, "line", { class: "grid", x1: frame.left, x2: frame.right, y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: frame.left - 6, y: y(tick) + 4, "text-anchor": "end" }, (chart.format ?? plain)(tick));
  }
  for (const tick of linearTicks(first, last, width / 70, { finest: 1 })) {
    const label = (last - first > last / 50 ? count : whole)(tick);
    add(svg, "text", { x: x(tick), y: frame.bottom + 16, "text-anchor": "middle" }, label);
  }
  drawRestarts(svg, shown, frame, x);
  for (const one of series.filter(({ smoothed }) => smoothed)) drawSeries(add(svg, "g", { class: "unsmoothed" }), one, x, y);
  for (const one of series) drawSeries(svg, { ...one, points: one.smoothed || one.points }, x, y);
  followPointer(chart, series, frame, (pixel) => first + ((pixel - frame.left) / width) * (last - first));
}

function drawLayerMap({ run, layers, svg, legend }, [first, last]) {
  svg.replaceChildren();
  svg.parentNode.hidden = !run.shown;
  if (!run.shown) return;
  const frame = { left: 58, right: svg.clientWidth - 14, top: 8, bottom: svg.clientHeight - 22 };
  const width = frame.right - frame.left;
  const height = (frame.bottom - frame.top) / layers.length;
  const x = (position) => frame.left + (Math.min(Math.max(position - first, 0), last - first) / (last - first)) * width;
  const nameOf = (layer) => (layer === 0 ? "embed" : layer === layers.length - 1 ? "head" : String(layer - 1));
  // A cell shows the most of its steps, so that a spike stays visible. A frozen layer has no cells.
  const values = layers.flatMap(({ points }) => points.map(most)).filter((value) => value > 0);
  const [low, high] = [smallest(values), largest(values)];
  legend.textContent = values.length > 0 ? ` ${run.name}: dark ${plain(low)}, bright ${plain(high)}` : ` ${run.name}`;
  layers.forEach(({ points }, layer) => {
    const y = frame.bottom - (layer + 1) * height;
    points.forEach((point, i) => {
      const [left, right] = [x(i > 0 ? points[i - 1][axis()] : first), x(point[axis()])];
      if (right <= left || !(most(point) > 0)) return;
      const level = Math.log(most(point) / low) / (Math.log(high / low) || 1);
      const cell = add(svg, "rect", { class: "cell", x: left, y, width: right - left, height, "shape-rendering": "crispEdges",
                                      fill: `hsl(${270 - 215 * level} 70% ${22 + 40 * level}%)` });
      add(cell, "title", {}, `${plain(most(point))} in layer ${nameOf(layer)}, step ${whole(point[0])}`);
    });
    const every = Math.ceil(14 / height);
    if (layer === layers.length - 1 || (layer % every === 0 && layer + every < layers.length)) {
      add(svg, "text", { x: frame.left - 6, y: y + height / 2 + 4, "text-anchor": "end" }, nameOf(layer));
    }
  });
  for (const tick of linearTicks(first, last, width / 70, { finest: 1 })) {
    add(svg, "text", { x: x(tick), y: frame.bottom + 16, "text-anchor": "middle" }, count(tick));
  }
}

function drawCharts() {
  const shown = runs.filter((run) => run.shown);
  const ends = shown.map((run) => (axis() ? run.curves.tokens?.last ?? 0 : run.steps));
  const starts = shown.flatMap((run) => Object.values(run.curves).map((curve) => curve.points[0][axis()]));
  const last = largest([1, ...ends]);
  // A branch begins late; any other run is drawn from 0.
  const first = smallest(starts) > last / 4 && smallest(starts) < last ? smallest(starts) : 0;
  for (const chart of CHARTS) drawChart(chart, shown, zoom ?? [first, last]);
  for (const map of LAYER_MAPS) drawLayerMap(map, zoom ?? [first, last]);
}

function setZoom(range) {
  if (range && range[1] - range[0] < 1) return;
  zoom = range;
  drawCharts();
}

nameRuns();
listRuns();
listSettings();
for (const chart of CHARTS) {
  const section = add(byId("charts"), "section");
  const heading = add(section, "h2", {}, chart.title);
  if (runs.some((run) => run.curves[chart.fields[1]])) add(heading, "small", {}, ` dashed: ${chart.second}`);
  chart.svg = add(section, "svg", { role: "img", "aria-label": chart.title });
}
for (const map of LAYER_MAPS) {
  const section = add(byId("charts"), "section");
  map.legend = add(add(section, "h2", {}, map.title), "small");
  map.svg = add(section, "svg", { role: "img", "aria-label": map.title });
}
byId("across").onchange = () => setZoom(null);
byId("logarithmic").onchange = byId("usual").onchange = byId("smoothing").oninput = drawCharts;
addEventListener("resize", drawCharts);
drawCharts();

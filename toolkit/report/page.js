// Conveniences only: the page is whole without this script. Text from a record is never parsed as markup.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const readout = document.getElementById("readout");
// Each experiment has controls of its own, and numbers its own runs.
const beside = (part, selector) => part.closest(".experiment").querySelector(selector);
all(".needs-script").forEach((part) => (part.hidden = false));

// A browser may restore a control's value on a reload, so each is also applied once.
function follow(control, apply) {
  control?.addEventListener("input", apply);
  if (control) apply();
}

function followBoxes(experiment) {
  const boxes = all("input[data-run]", experiment);
  const groupBoxes = all("input[data-group]", experiment);
  const membersOf = (groupBox) => boxes.filter((box) => box.dataset.member === groupBox.dataset.group);

  function showTicked() {
    const show = (selector, box) => all(selector, experiment).forEach((part) => part.classList.toggle("unticked", !box.checked));
    boxes.forEach((box) => show(`.run-${box.dataset.run}`, box));
    for (const box of groupBoxes) {
      box.checked = membersOf(box).some((member) => member.checked);
      show(`.group-${box.dataset.group}`, box);
    }
  }

  boxes.forEach((box) => box.addEventListener("input", showTicked));
  for (const box of groupBoxes) {
    box.addEventListener("input", () => {
      membersOf(box).forEach((member) => (member.checked = box.checked));
      showTicked();
    });
  }
  showTicked();
}

const readingsOf = (line) => (line.readings ??= JSON.parse(line.dataset.readings));

// A centred mean does not lag. It narrows at the start, where a loss is steepest.
function smoothed(readings, column, radius) {
  return readings.map(([x], index) => {
    const reach = Math.min(radius, x - readings[0][0]) + 1e-6;
    let sum = 0, weights = 0;
    for (const direction of [-1, 1]) {
      for (let at = index + (direction > 0); Math.abs(readings[at]?.[0] - x) < reach; at += direction) {
        const weight = 1 - Math.abs(readings[at][0] - x) / reach;
        sum += weight * readings[at][column];
        weights += weight;
      }
    }
    return sum / weights;
  });
}

function draw(chart) {
  const [scale, smoothing] = [".scale", ".smoothing"].map((control) => beside(chart, control));
  const axes = all("[data-axis]", chart);
  const axis = axes.find((each) => each.dataset.scale === scale.value) ?? axes[0];
  axes.forEach((each) => each.toggleAttribute("hidden", each !== axis));
  const isLog = axis.dataset.scale === "log";
  chart.parentElement.querySelector("figcaption small").textContent =
    isLog ? "log scale" : scale.value === "log" ? "has no log scale" : "";
  const [low, high, start, end] = JSON.parse(axis.dataset.axis);
  const along = isLog ? Math.log10 : (value) => value;
  const place = (value) =>
    start + ((along(Math.min(high, Math.max(low, value))) - along(low)) / (along(high) - along(low))) * (end - start);
  for (const line of all("[data-readings]", chart)) {
    const readings = readingsOf(line);
    const isMean = line.classList.contains("mean");
    const points = (column, radius) =>
      smoothed(readings, column, radius).map((value, index) => `${readings[index][0]},${place(value).toFixed(1)}`);
    const dots = all("circle", line);
    const radius = dots.length ? 0 : Number(smoothing.value);
    const middle = points(2, radius);
    line.querySelector("polyline").setAttribute("points", middle.join(" "));
    dots.forEach((dot, index) => dot.setAttribute("cy", middle[index].split(",")[1]));
    // A run's band keeps its spikes. Where it has none, the band is the line as it was logged.
    const [lows, highs] = (readings[0].length > 3 ? [3, 4] : [2, 2]).map((column) => points(column, isMean ? radius : 0));
    const band = chart.querySelector(`polygon[data-line="${line.dataset.line}"]`);
    band.setAttribute("points", readings[0].length > 3 || (radius && !isMean) ? [...highs, ...lows.reverse()].join(" ") : "");
  }
}

for (const experiment of all(".experiment")) {
  const [scale, smoothing, means] = [".scale", ".smoothing", ".means"].map((control) => beside(experiment, control));
  const drawAll = () => all(".chart svg", experiment).forEach(draw);
  followBoxes(experiment);
  follow(scale, drawAll);
  smoothing?.addEventListener("input", drawAll);
  follow(means, () => experiment.classList.toggle("over-seeds", means.checked));
}

for (const image of all("img")) {
  image.addEventListener("click", () => {
    const enlarge = !image.classList.contains("enlarged");
    all("img", image.closest("figure")).forEach((each) => each.classList.toggle("enlarged", enlarge));
  });
}

for (const slider of all("input[data-steps]")) {
  follow(slider, () => {
    const step = JSON.parse(slider.dataset.steps)[slider.value];
    for (const run of all(".side-by-side > div", slider.closest("figure"))) {
      const frames = all("[data-step]", run);
      const shown = frames.findLast((frame) => Number(frame.dataset.step) <= step) ?? frames[0];
      frames.forEach((frame) => (frame.hidden = frame !== shown));
    }
  });
}

for (const button of navigator.clipboard ? all(".reproduce button") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

function cell(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function readingCells(line, x) {
  const nearer = (a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a);
  const [, step, value, low, high] = readingsOf(line).reduce(nearer);
  const label = beside(line, `input[data-${line.dataset.line.replace("-", '="')}"]`).nextElementSibling;
  const spread = line.classList.contains("mean") && low < high ? ` ± ${Number((high - value).toPrecision(2))}` : "";
  return [label.cloneNode(true), cell("b", value + spread), cell("small", `step ${step.toLocaleString("en")}`)];
}

for (const chart of all(".chart svg")) {
  const moveCursor = (x) => ["x1", "x2"].forEach((end) => chart.querySelector(".cursor").setAttribute(end, x));
  chart.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    moveCursor(x);
    const shown = all("[data-readings]", chart).filter((line) => getComputedStyle(line).display !== "none");
    readout.replaceChildren(...shown.flatMap((line) => readingCells(line, x)));
    readout.hidden = !readout.children.length;
    const { clientWidth, clientHeight } = document.documentElement;
    readout.style.left = `${Math.max(0, Math.min(event.clientX + 14, clientWidth - readout.offsetWidth))}px`;
    readout.style.top = `${Math.max(0, Math.min(event.clientY + 14, clientHeight - readout.offsetHeight))}px`;
  });
  chart.addEventListener("pointerleave", () => {
    moveCursor(-9);
    readout.hidden = true;
  });
}

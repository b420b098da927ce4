// Conveniences only: the page is whole without this script. Text from a record is never parsed as markup.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const boxes = all("input[data-run]");
const readout = document.getElementById("readout");

for (const box of boxes) {
  const apply = () => all(`.run-${box.dataset.run}`).forEach((part) => part.classList.toggle("unticked", !box.checked));
  box.addEventListener("change", apply);
  apply();
}

for (const image of all("img")) {
  image.addEventListener("click", () => {
    const enlarge = !image.classList.contains("enlarged");
    all("img", image.closest("figure")).forEach((each) => each.classList.toggle("enlarged", enlarge));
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
  line.readings ??= JSON.parse(line.dataset.readings);
  const [, step, value] = line.readings.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
  const label = boxes[line.dataset.run].nextElementSibling.cloneNode(true);
  return [label, cell("b", value), cell("small", `step ${step.toLocaleString("en")}`)];
}

for (const chart of all(".chart svg")) {
  const moveCursor = (x) => ["x1", "x2"].forEach((end) => chart.querySelector(".cursor").setAttribute(end, x));
  chart.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    moveCursor(x);
    readout.replaceChildren(...all("g:not(.unticked)", chart).flatMap((line) => readingCells(line, x)));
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

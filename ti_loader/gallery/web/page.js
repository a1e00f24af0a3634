// Users' text reaches the page through `textContent` and attributes alone, so it is never read as markup.
"use strict";

const BATCH = 48; // Only this many things are built at a time, so the page opens as fast with 5,000 cards as with 50.
const byId = (id) => document.getElementById(id);
const { cards, groups, problems } = JSON.parse(byId("contents").textContent);
const [search, model, folder, list, more, large] = ["search", "model", "folder", "list", "more", "large"].map(byId);
const viewButtons = [...byId("views").children];

let view = "cards";
let rows = []; // What the filters let through, in order: each is a heading, a card or a problem.
let built = 0; // How many of the rows are on the page.
let opened = 0; // The row that the large view shows.

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text }, className && { className });
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Searching and filtering.

const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

function textOf(card) {
  const values = [...card.facts, ...card.details].map(([, value]) => value);
  card.text ??= folded([card.title, card.trigger, card.description, card.folder, ...card.badges, ...values].join("\n"));
  return card.text;
}

function matches() {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  const [family, prefix] = [model.value, folder.value];
  const passes = (card) =>
    (!family || card.models.includes(family)) &&
    `${card.folder}/`.startsWith(prefix) &&
    words.every((word) => textOf(card).includes(word));
  return {
    cards: cards.filter(passes),
    groups: groups.filter((group) => group.members.some((index) => passes(cards[index]))),
    problems: problems.filter(({ name, reason }) => words.every((word) => folded(name + reason).includes(word))),
  };
}

const VIEWS = {
  cards: { all: cards, noun: "card", rowsOf: (found) => found.map((card) => ({ card })) },
  groups: {
    all: groups,
    noun: "group",
    rowsOf: (found) =>
      found.flatMap(({ title, members }) => [{ heading: title }, ...members.map((index) => ({ card: cards[index] }))]),
  },
  problems: {
    all: problems,
    noun: "file",
    rowsOf: (found) =>
      [...new Set(found.map(({ kind }) => kind))].flatMap((kind) => {
        const own = found.filter((problem) => problem.kind === kind);
        return [{ heading: `${counted(own.length, "file")} ${kind}` }, ...own.map((problem) => ({ problem }))];
      }),
  },
};

function refresh() {
  const found = matches();
  for (const button of viewButtons) {
    button.setAttribute("aria-pressed", button.dataset.view === view);
    button.firstElementChild.textContent = found[button.dataset.view].length.toLocaleString("en");
  }
  model.disabled = folder.disabled = view === "problems";
  const { all, noun, rowsOf } = VIEWS[view];
  const count = found[view].length;
  const some = count ? `${count.toLocaleString("en")} of ${counted(all.length, noun)}` : "Nothing matches.";
  byId("status").textContent = count === all.length ? "" : some;
  [rows, built] = [rowsOf(found[view]), 0];
  list.replaceChildren();
  buildMore();
}

// Building what is shown.

function buildMore() {
  const batch = rows.slice(built, built + BATCH).map(({ heading, problem }, offset) => {
    if (heading) return element("h2", heading, "heading");
    return problem ? problemElement(problem) : smallCard(built + offset);
  });
  list.append(...batch);
  built += batch.length;
  more.hidden = built === rows.length;
  nearEnd.unobserve(more); // Observing anew reports the button again if it is still near the window.
  nearEnd.observe(more);
}

function problemElement({ name, reason }) {
  const box = element("div", "", "problem");
  box.append(element("strong", name), element("p", reason));
  return box;
}

function figure({ file, label, caption }, card) {
  const [box, frame] = [element("figure"), element("div", "", "frame")];
  const image = Object.assign(element("img"), { loading: "lazy", alt: `${card.title} ${label}`.trim(), src: file });
  image.onerror = () => image.replaceWith(element("p", "Not drawn yet", "note"));
  frame.append(image, element("span", label, "label"));
  box.append(frame, element("figcaption", caption));
  return box;
}

function cardElement(card, pictures, facts) {
  const article = byId("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => article.querySelector(selector);
  article.classList.toggle("best", card.best);
  part(".pictures").append(...pictures.map((picture) => figure(picture, card)));
  if (!pictures.length) part(".pictures").append(element("p", card.note || "No picture", "note"));
  part(".open").textContent = part(".open").title = card.title;
  if (card.best) part(".badges").append(element("li", "best", "winner"));
  part(".badges").append(...card.badges.map((badge) => element("li", badge)));
  part(".description").textContent = card.description;
  part("dl").append(...facts.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
  part(".trigger").hidden = !card.trigger;
  part("code").textContent = card.trigger;
  part(".copy").setAttribute("aria-label", `Copy ${card.trigger}`);
  part(".copy").onclick = () => copy(part("code"), part(".copy"));
  return article;
}

function smallCard(row) {
  const { card } = rows[row];
  const article = cardElement(card, card.pictures.slice(0, 2), card.facts);
  if (card.pictures.length > 2) {
    article.firstElementChild.append(element("span", `+${card.pictures.length - 2}`, "label further"));
  }
  article.querySelector(".open").onclick = article.querySelector(".pictures").onclick = () => showLarge(row);
  return article;
}

// A bucket's website has no HTTPS, and so no `navigator.clipboard`. Copying the selection works everywhere.
function copy(code, button) {
  getSelection().selectAllChildren(code);
  const copied = document.execCommand("copy");
  if (copied) getSelection().removeAllRanges();
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// The large view.

function showLarge(row) {
  const { card } = rows[(opened = row)];
  byId("large-title").textContent = card.title;
  byId("large-card").replaceChildren(cardElement(card, card.pictures, [...card.facts, ...card.details]));
  if (!large.open) large.showModal();
}

function step(by) {
  let row = opened + by;
  while (rows[row] && !rows[row].card) row += by;
  if (rows[row]) showLarge(row);
}

byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => large.close();
large.onclick = (event) => event.target === large && large.close();
large.onclose = () => {
  while (built <= opened && built < rows.length) buildMore();
  list.children[opened]?.querySelector(".open")?.focus();
};

// The controls.

function offer(select, choices) {
  select.append(...choices.map(([text, value]) => new Option(text, value)));
  select.hidden = !choices.length;
}

const sorted = (names) => [...new Set(names)].sort(new Intl.Collator("en", { numeric: true }).compare);
const withParents = (path) => path.split("/").map((_, depth, parts) => parts.slice(0, depth + 1).join("/"));
const folders = sorted(cards.map((card) => card.folder));
offer(model, sorted(cards.flatMap((card) => card.models)).map((name) => [name, name]));
offer(folder, folders.length > 1 ? sorted(folders.filter(Boolean).flatMap(withParents)).map((path) => [path, `${path}/`]) : []);

function refreshFromTop() {
  refresh();
  scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight));
}

search.oninput = model.onchange = folder.onchange = refreshFromTop;
for (const button of viewButtons) {
  button.hidden = !VIEWS[button.dataset.view].all.length;
  button.onclick = () => {
    view = button.dataset.view;
    refreshFromTop();
  };
}
byId("views").hidden = !groups.length && !problems.length;
if (!cards.length && problems.length) view = "problems";

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (large.open) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) step(by);
  } else if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
};

const nearEnd = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && buildMore(), { rootMargin: "800px" });
more.onclick = buildMore;
refresh();

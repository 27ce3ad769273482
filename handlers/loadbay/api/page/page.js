"use strict";
const REFRESH_MS = 3000, PATIENCE_MS = 15000;
// A page that is slow to make is asked for less often, so that it takes at most 5% of the server's time.
const IDLE_FACTOR = 20;
const filter = document.getElementById("filter"), lost = document.getElementById("lost");
const isSaved = !location.protocol.startsWith("http");
// Not location.href, which may hold a password: fetch refuses such a URL.
const folder = location.origin + location.pathname.replace(/\/_ui\/*$/, "");
const ownUrl = location.origin + location.pathname + location.search;

// The filter

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = element => {
    const parts = element.matches("article") ? [element] : element.querySelectorAll("th, .state, .note");
    const text = Array.from(parts, part => part.textContent).join(" ").toLowerCase();
    return words.every(word => text.includes(word));
  };
  for (const element of document.querySelectorAll("[data-model], [data-queue], article")) {
    const isHidden = words.length > 0 && !matches(element);
    if (element.hidden !== isHidden) element.hidden = isHidden;
  }
  const count = selector => document.querySelectorAll(selector).length;
  document.getElementById("matches").textContent =
    words.length ? `${count("[data-model]:not([hidden])")} of ${count("[data-model]")} models` : "";
}

// The curl commands

const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
let keyIsNeeded = isSaved ? true : undefined;

// A proxy may ask for a key of which the server knows nothing, so the way to tell is to ask without one.
async function findWhetherKeyIsNeeded() {
  try {
    const options = {credentials: "omit", cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS)};
    keyIsNeeded ??= !(await fetch(`${folder}/_status`, options)).ok;
  } catch {
    // The command then has a key, which a server that needs none ignores.
  }
}

function urlOf(details) {
  const name = encodeURIComponent(details.closest("[data-model]").dataset.model);
  if (isSaved) return `"$BASE"/${quoted(name)}`;
  const isUnderBase = /\/predictions\/[^/]+\/[^/]+$/.test(folder);
  return quoted(isUnderBase ? `${folder}/${name}` : `${folder}/predictions/${details.dataset.route ?? name}`);
}

function showCommand(details) {
  const sample = document.getElementById("samples").children[details.dataset.sample].dataset;
  const key = keyIsNeeded === false ? "" : ' -H "Authorization: Bearer $KEY"';
  const source = sample.source && `${sample.source} |\n  `;
  const command = `${source}curl -sS -g ${urlOf(details)}${key} \\\n  ${sample.arguments}`;
  const note = [sample.note, key && "Set KEY to your key.", isSaved && "Set BASE to the archive's URL."];
  for (const [tag, text] of [["pre", command], ["small", note.filter(Boolean).join(" ")]]) {
    const element = details.querySelector(tag) ?? details.appendChild(document.createElement(tag));
    if (element.textContent !== text) element.textContent = text;
  }
}

// Refreshing. Nodes are changed in place, which keeps the scroll position, the selection and what is open.

const OWN_ATTRIBUTES = ["open", "hidden"];

function keyOf(node) {
  const data = node.dataset ?? {};
  return `${node.nodeName} ${data.model ?? data.queue ?? data.key ?? node.id ?? ""}`;
}

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !OWN_ATTRIBUTES.includes(name)) node.removeAttribute(name);
  }
  for (const {name, value} of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (!node.matches("[data-sample]")) updateChildren(node, fresh);
}

function updateChildren(parent, fresh) {
  const unused = new Map();
  for (const child of parent.childNodes) {
    const key = keyOf(child);
    if (!unused.has(key)) unused.set(key, []);
    unused.get(key).push(child);
  }
  const pairs = Array.from(fresh.childNodes, child => [unused.get(keyOf(child))?.shift(), child]);
  for (const child of [...unused.values()].flat()) child.remove();
  let next = parent.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) update(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
  }
}

async function fetchPage() {
  const response = await fetch(ownUrl, {cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS)});
  if (!response.ok) throw new RangeError(`The server answers with status ${response.status}.`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("samples")) throw new RangeError("The server answers with another page.");
  return page;
}

async function refresh() {
  try {
    const page = await fetchPage();
    for (const part of ["#summary-line", "main", "footer"]) {
      update(document.querySelector(part), page.querySelector(part));
    }
    document.title = page.title;
    lost.hidden = true;
  } catch (error) {
    const cause = error instanceof RangeError ? error.message : "The server cannot be reached.";
    const text = `${cause} This is how it was at ${document.querySelector("header time").textContent}.`;
    if (lost.textContent !== text) lost.textContent = text;
    document.title = "No answer · loadbay";
    lost.hidden = false;
  }
  applyFilter();
  document.querySelectorAll("[data-sample][open]").forEach(showCommand);
}

async function keepRefreshing() {
  const began = performance.now();
  if (!document.hidden) await refresh();
  const pause = lost.hidden ? Math.min(IDLE_FACTOR * (performance.now() - began), 30000) : 0;
  setTimeout(keepRefreshing, Math.max(REFRESH_MS, pause));
}

filter.addEventListener("input", applyFilter);
document.addEventListener("toggle", async ({target}) => {
  if (!target.open || !target.matches("[data-sample]")) return;
  await findWhetherKeyIsNeeded();
  showCommand(target);
}, true);
if (!isSaved) setTimeout(keepRefreshing, REFRESH_MS);

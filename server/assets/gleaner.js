// Keeps live pages fresh, shows times in the reader's zone, and keeps a form's chosen files
// when it comes back with errors.

const REFRESH_MS = 1500;
const DOUBLE_CLICK_MS = 2000;
const PATIENCE_MS = 30_000;
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { day: "numeric", month: "short" };

const main = document.querySelector("main");
let sentAt = -Infinity;

/** @param {ParentNode} root */
function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const today = new Date();
    const year = date.getFullYear() === today.getFullYear() ? {} : { year: "numeric" };
    const day = date.toDateString() === today.toDateString() ? {} : { ...DAY, ...year };
    const formats = { day: { ...DAY, ...year }, minute: { ...day, ...CLOCK } };
    const format = formats[time.dataset.precision] ?? { ...day, ...CLOCK, second: "2-digit" };
    time.textContent = date.toLocaleString(undefined, format);
  }
}

/** @type {(one: Node, other: Node) => boolean} */
const areAlike = (one, other) => one.nodeName === other.nodeName && keyOf(one) === keyOf(other);
/** @type {(node: Node) => string | undefined} */
const keyOf = (node) => node.getAttribute?.("id") ?? undefined;

/**
 * Changes only what differs, so that focus, selections, typing and open details stay.
 * @param {Node} old
 * @param {Node} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let twin = place;
    while (twin && keyOf(child) && !areAlike(twin, child)) twin = twin.nextSibling;
    if (!twin || !areAlike(twin, child)) {
      old.insertBefore(child, place);
      continue;
    }
    while (place !== twin) place = dropped(place);
    morph(twin, child);
    place = twin.nextSibling;
  }
  while (place) place = dropped(place);
}

/** @type {(node: ChildNode) => ChildNode | null} */
function dropped(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

/** @param {Response} response */
async function read(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localise(page);
  return page;
}

/** @param {Document} page */
function show(page) {
  morph(main, page.querySelector("main"));
  document.title = page.title;
}

/** @param {string} text */
function report(text) {
  const trouble = document.getElementById("trouble");
  if (trouble.textContent !== text) Object.assign(trouble, { textContent: text, hidden: !text });
}

async function keepFresh() {
  while (main.hasAttribute("data-live")) {
    await new Promise((wake) => setTimeout(wake, REFRESH_MS));
    if (document.hidden) continue;
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status >= 500) throw new Error(response.statusText);
      show(await read(response));
      report("");
    } catch {
      report("The server does not answer, so this page may be out of date.");
    }
  }
}

/** @param {HTMLFormElement} form */
async function upload(form) {
  const button = form.querySelector("#send");
  Object.assign(button, { disabled: true, textContent: "Sending…" });
  try {
    const response = await fetch(location.href, { method: "POST", body: new FormData(form) });
    if (response.redirected) return location.assign(response.url);
    const page = await read(response);
    if (response.ok || page.querySelector("#submit")) {
      show(page);
      report("");
      scrollTo(0, 0);
      main.querySelector("[aria-invalid]")?.focus();
    } else {
      report(response.status === 401 ? "Log in again in another tab." : page.querySelector("main p").textContent);
    }
  } catch {
    report("The form did not get through. It can be sent again.");
  } finally {
    Object.assign(button, { disabled: false, textContent: "Submit" });
  }
}

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (event.timeStamp < sentAt + DOUBLE_CLICK_MS || (question && !confirm(question))) {
    event.preventDefault();
  } else if (event.target.matches("#submit")) {
    event.preventDefault();
    upload(event.target);
  } else if (event.target.method === "post") {
    sentAt = event.timeStamp;
  }
});

// A reload must not send a form again.
history.replaceState(null, "");
localise(document);
keepFresh();

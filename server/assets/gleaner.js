// Keeps live pages fresh, shows times in the reader's zone, and sends forms so that nothing is
// typed or chosen twice.

const REFRESH_MS = 1500;
const LOGIN_CHECK_MS = 500;
const ACCOUNT = new URL("../account", import.meta.url);
const PATIENCE_MS = 30_000;
const SILENCE = "The server does not answer, so this page may be out of date.";
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { day: "numeric", month: "short" };

const main = document.querySelector("main");
// A form is on its way, or the page waits for a login.
let isBusy = false;
/** @type {WeakSet<HTMLFormElement>} */
const editedForms = new WeakSet();

/** @type {(milliseconds: number) => Promise<void>} */
const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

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
  // What is typed stays, and so must the record of what it was typed over.
  if (old.isEqualNode(fresh) || (old.name === "was" && editedForms.has(old.form))) return;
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

/**
 * @param {string | URL} url
 * @param {RequestInit} options
 * @returns {Promise<{response: Response, page: Document}>}
 */
async function load(url, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  const response = await fetch(url, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localise(page);
  // Its links are relative to its own address.
  if (new URL(response.url).pathname !== location.pathname) {
    for (const name of ["href", "action"]) {
      for (const it of page.querySelectorAll(`[${name}]`)) it.setAttribute(name, new URL(it.getAttribute(name), response.url));
    }
  }
  return { response, page };
}

/** @param {string} text */
function report(text) {
  const trouble = document.getElementById("trouble");
  if (trouble.textContent !== text) Object.assign(trouble, { textContent: text, hidden: !text });
}

/**
 * If the login has ended, the page is put aside, with all that is typed in it, until there is another.
 * @returns {Promise<boolean>} Whether the same user was still logged in.
 */
async function keepLoggedIn() {
  let { response, page } = await load(ACCOUNT);
  const hasEnded = response.status === 401;
  if (hasEnded) {
    const kept = [...main.childNodes];
    main.replaceChildren(...page.querySelector("main").childNodes);
    main.querySelector("#name").focus();
    report("Your login has ended. Log in here or in another tab, and the page comes back as you left it.");
    while (!response.ok) {
      await pause(LOGIN_CHECK_MS);
      if (!document.hidden) ({ response, page } = await load(ACCOUNT).catch(() => ({ response, page })));
    }
    main.replaceChildren(...kept);
    report("");
  }
  const [shown, actual] = [document, page].map((it) => it.querySelector(".who a"));
  const isTheSame = shown.textContent === actual.textContent;
  shown.textContent = actual.textContent;
  for (const field of document.getElementsByName("csrf")) field.value = page.querySelector("[name=csrf]").value;
  return isTheSame && !hasEnded;
}

async function keepFresh() {
  const isWanted = () => main.hasAttribute("data-live") && !isBusy;
  while (main.hasAttribute("data-live")) {
    await pause(REFRESH_MS);
    if (document.hidden || !isWanted()) continue;
    try {
      const { response, page } = await load(location.href);
      if (response.status >= 500) throw new Error(response.statusText);
      if (!isWanted()) continue;
      if (response.status === 401 && document.querySelector(".who")) {
        isBusy = true;
        await keepLoggedIn().finally(() => (isBusy = false));
        continue;
      }
      morph(main, page.querySelector("main"));
      document.title = page.title;
      if (document.getElementById("trouble").textContent === SILENCE) report("");
    } catch {
      report(SILENCE);
    }
  }
}

/**
 * Shows the answer to a form. No page can hold files or passwords, so those are carried over.
 * @param {Document} page
 * @param {boolean} isRefusal
 */
function answer(page, isRefusal) {
  const old = main.querySelectorAll(isRefusal ? "[type=file], [type=password]" : "[type=file]");
  main.replaceChildren(...page.querySelector("main").childNodes);
  main.removeAttribute("data-live");
  document.title = page.title;
  for (const { id, type, files, value } of old) {
    Object.assign(document.getElementById(id) ?? {}, type === "file" ? { files } : { value });
  }
  scrollTo(0, 0);
  main.querySelector("[aria-invalid], #preview")?.focus();
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLButtonElement | null} button
 */
function post(form, button) {
  const fields = new FormData(form, button);
  if (button?.dataset.confirm) fields.set("confirmed", "on");
  // The preview has brought the files already.
  if (button?.id === "start") form.querySelectorAll("[type=file]").forEach((it) => fields.delete(it.name));
  const body = form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields);
  return load(button?.getAttribute("formaction") ?? form.action, { method: "POST", body });
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLButtonElement | null} button
 * @returns {Promise<boolean>} Whether the browser goes on to another page.
 */
async function send(form, button) {
  if (!(await keepLoggedIn())) {
    report("You have logged in anew. The form has not been sent yet.");
    return false;
  }
  report("");
  form.ariaBusy = true;
  const { response, page } = await post(form, button).finally(() => (form.ariaBusy = null));
  if (response.redirected) location.assign(response.url);
  else if (response.ok || page.querySelector("main form:not(#login)")) answer(page, !response.ok);
  else report(page.querySelector("main p").textContent);
  return response.redirected;
}

main.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  const isLogin = form.id === "login";
  if (form.method !== "post" || (isLogin && !isBusy)) return;
  event.preventDefault();
  try {
    if (isLogin) {
      const { response, page } = await post(form, button);
      if (!response.redirected) answer(page, false);
    } else if (!isBusy && (!button?.dataset.confirm || confirm(button.dataset.confirm))) {
      isBusy = true;
      isBusy = await send(form, button);
    }
  } catch {
    isBusy = isLogin;
    report("The form did not get through. It can be sent again.");
  }
});

// The second click of two may land on the next page.
main.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());
main.addEventListener("input", ({ target }) => {
  editedForms.add(target.form);
  document.getElementById("preview")?.remove();
});
addEventListener("pageshow", (event) => event.persisted && (isBusy = false));

// A reload must not send a form again.
history.replaceState(null, "");
localise(document);
keepFresh();

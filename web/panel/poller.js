const POLL_MS = 500;
const RETRY_MS = 2000;

/** Calls `poll`, which resolves to whether it succeeded, for as long as `element` can be seen. */
export function pollWhileVisible(element, poll) {
  let onScreen = false;
  let looping = false;
  const visible = () => onScreen && !document.hidden;

  async function loop() {
    if (looping) return;
    looping = true;
    try {
      while (visible()) {
        // The pause starts after the answer, so requests never pile up on a busy server.
        const pause = (await poll()) ? POLL_MS : RETRY_MS;
        await new Promise((resume) => setTimeout(resume, pause));
      }
    } finally {
      looping = false;
    }
  }

  new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    loop();
  }).observe(element);
  document.addEventListener("visibilitychange", loop);
}

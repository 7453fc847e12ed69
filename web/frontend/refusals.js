const REFUSAL = /\.quant\.errors\.\w+$/;
const TOAST_MS = 20_000;

/** The frontend keeps an error's message deep in its details. That of a refused file says what to do. */
export function announceRefusal(app, { exception_type, exception_message }) {
  if (!REFUSAL.test(exception_type)) return;
  const summary = "PagedQuant cannot use a file";
  app.extensionManager.toast.add({
    severity: "error",
    summary,
    detail: exception_message.trim(),
    life: TOAST_MS,
  });
}

"""The console as a user sees it: by labels and roles."""

import os
from urllib.parse import quote

import pytest

not_in_firefox = pytest.mark.skipif(
    os.environ.get("TEST_BROWSER") == "firefox",
    reason="Playwright cannot see its downloads, or emulate its theme or a lost network",
)

# With Firefox, `goto` never learns that a change of only the fragment is done.
FOLLOW = """(fragment) => location.hash === fragment || new Promise((resolve) => {
    addEventListener("hashchange", () => resolve(), { once: true });
    location.hash = fragment;
})"""


class Console:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.dialog = page.get_by_role("dialog")
        self.banners = page.locator(".banners")
        self.warnings = self.dialog.locator(".warnings li")
        self.notice = page.get_by_role("status")
        self._problems = []
        page.on("pageerror", lambda error: self._problems.append(error.stack))
        page.on("console", self._note)

    def _note(self, line):
        if line.type != "verbose":  # Such as Chromium's advice on password managers.
            self._problems.append(line.text)

    def take_problems(self):
        """Scripts' errors and breaches of the content security policy, since the last call."""
        problems, self._problems = self._problems, []
        return [text for text in problems if not text.startswith("Failed to load resource")]

    def open(self, *segments):
        fragment = f"#/{'/'.join(quote(each, safe='') for each in segments)}"
        if self.page.url.startswith(self.url):
            self.page.evaluate(FOLLOW, fragment)
        else:
            self.page.goto(f"{self.url}/{fragment}")

    def sign_in(self, user, password):
        self.page.get_by_label("User name").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def button(self, label, within=None):
        return (within or self.page).get_by_role("button", name=label, exact=True)

    def panel(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def row(self, text, within=None):
        return (within or self.page).get_by_role("row").filter(has_text=text)

    def tile(self, label):
        term = self.page.get_by_text(label, exact=True)
        return self.page.locator(".tiles > div").filter(has=term).locator("dd")

    def fill(self, **values):
        """Fills the open form. An underscore in a label stands for a space."""
        for label, value in values.items():
            role = "textbox" if isinstance(value, str) else "spinbutton"
            field = self.dialog.get_by_role(role, name=label.replace("_", " "), exact=True)
            field.last.fill(str(value))

    def choose(self, label, value):
        self.dialog.get_by_role("combobox", name=label).select_option(value)

    def enter(self, key, value, read_as=None):
        """Fills the last row of the form's table."""
        self.dialog.get_by_label("Key", exact=True).last.fill(key)
        self.fill(Value=value)
        if read_as:
            self.dialog.get_by_label("Read as").last.select_option(read_as)

    def add_row(self, *entry):
        self.button("Add a row").click()
        self.enter(*entry)

    def tick(self, label, is_ticked=True):
        self.dialog.get_by_role("checkbox", name=label).set_checked(is_ticked)

    def review(self, verb):
        """Submits a form that has something to say first, and returns its warnings."""
        self.button(verb, self.dialog).click()
        self.dialog.locator(".review > *").first.wait_for()
        return self.warnings

    def cancel(self):
        self.submit("Cancel")

    def submit(self, verb):
        """Returns once the form is accepted."""
        self.button(verb, self.dialog).click()
        self.dialog.wait_for(state="detached")

    def refusal(self, verb):
        self.button(verb, self.dialog).click()
        return self.dialog.get_by_role("alert")

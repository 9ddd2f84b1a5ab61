"""The viewer's page as a user works it. Positions are level-0 pixels of a generated slide, fitted to the view."""

import re
import time

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
WIDTH, HEIGHT = 448, 320
TIMEOUT_S = 60

expect.set_options(timeout=1000 * TIMEOUT_S)


class Tab:
    """`tab("#id")` is a locator."""

    def __init__(self, page):
        self.page = page

    def __call__(self, selector):
        return self.page.locator(selector)

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def press_at_once(self, *events):
        """Key presses with no time between them, however busy the machine is. Each is (key, code)."""
        script = """(events) => events.forEach(([key, code]) =>
            document.body.dispatchEvent(new KeyboardEvent("keydown", {key, code, bubbles: true})))"""
        self.page.evaluate(script, events)

    def go_to(self, name):
        self("#tabs").get_by_text(name).click()

    def open_slide(self, number):
        self("#slides button").nth(number).click()

    def saved(self, counts=None):
        """Wait until all is saved, and the classes' heading has these words, such as "2 labels" or "1 shape"."""
        expect(self("#saved")).to_have_text("All saved")
        if counts:
            expect(self("#label-count")).to_have_text(re.compile(rf"\b{counts}$"))

    def says(self, text):
        expect(self("#toast")).to_contain_text(text)

    def add_class(self, name):
        self.page.get_by_label("New class").fill(name)
        self.press("Enter")
        self.saved()

    def type_name(self, old, new):
        self.page.get_by_label(f"Rename {old}").click()
        self.page.get_by_label("New name").fill(new)

    def on_screen(self, x, y):
        expect(self("#scale")).to_be_visible()
        box = self("#stage").bounding_box()
        scale = min(box["width"] / WIDTH, box["height"] / HEIGHT)
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        return middle[0] + scale * (x - WIDTH / 2), middle[1] + scale * (y - HEIGHT / 2)

    def drag(self, first, *others, release=True):
        self.page.mouse.move(*self.on_screen(*first))
        self.page.mouse.down()
        for point in others:
            self.page.mouse.move(*self.on_screen(*point))
        if release:
            self.page.mouse.up()

    def label_tiles(self, *corners):
        """Click a tile of 32 px with the Tile tool, or drag through several, once the slide's tiles are there."""
        middles = [(x + 16, y + 16) for x, y in corners]
        self.press("t")
        self.page.mouse.move(*self.on_screen(*middles[0]))
        expect(self("#cursor")).to_be_visible()
        self.drag(*middles)

    def colour(self, canvas, x, y):
        """[red, green, blue, alpha] of a canvas at a point of the slide."""
        script = """(canvas, [x, y]) => {
            const box = canvas.getBoundingClientRect();
            return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data];
        }"""
        return self(canvas).evaluate(script, self.on_screen(x, y))

    def shows(self, canvas, x, y, colour):
        """Wait until a canvas has this colour at a point, or is clear there for None."""

        def is_shown():
            *found, alpha = self.colour(canvas, x, y)
            if colour is None:
                return alpha == 0
            return alpha > 0 and all(abs(a - b) <= 30 for a, b in zip(found, colour, strict=True))

        self.until(is_shown)

    def suggestion(self):
        """The row on show in Suggested, once it has been there for long enough to be answered."""
        return int(self("#current[data-seen=true]").get_attribute("data-row"))

    def cards(self, count):
        """The cards of the grid on show, once there are so many and all have their picture."""
        cards = self(".grid:visible button")
        expect(cards).to_have_count(count)
        self.until(lambda: cards.locator("img").evaluate_all("(all) => all.every((image) => image.naturalWidth)"))
        return cards

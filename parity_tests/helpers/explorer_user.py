"""Using the explorer through its widgets, as a browser does."""

import html
import re

import numpy as np

from functrain import plot, schedules


def _shown_in(widget):
    if getattr(widget.layout, "display", None) != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from _shown_in(child)


class User:
    def __init__(self, *arguments, **keywords):
        self.panel = plot.explorer(*arguments, **keywords)
        (self.figure,) = self.all("FigureWidget")

    def all(self, kind):
        return [widget for widget in _shown_in(self.panel) if type(widget).__name__ == kind]

    def control(self, name):
        """The first with this label."""
        return next(w for w in _shown_in(self.panel) if getattr(w, "description", "") == name)

    def set(self, name, value):
        self.control(name).value = value

    def click(self, name):
        self.control(name).click()

    def sliders(self):
        """Each slider, with the box beside it."""
        return [row.children for row in self.all("HBox") if len(row.children) == 2]

    def zoom(self, start, end):
        self.figure.plotly_relayout({"xaxis.range[0]": start, "xaxis.range[1]": end})

    def double_click(self):
        self.figure.plotly_relayout({"xaxis.autorange": True})

    @property
    def error(self):
        return _text(self.all("HTML")[0].value)

    @property
    def words(self):
        return _text(self.all("HTML")[1].value)

    @property
    def code(self):
        blocks = re.findall(r"(?s)<pre.*?</pre>", self.all("HTML")[2].value)
        return [_text(block) for block in blocks]

    @property
    def curves(self):
        """Each curve's steps and rates, by its name in the legend."""
        shown = [trace for trace in self.figure.data if trace.visible]
        return {one.name: (np.array(one.customdata), np.array(one.y, float)) for one in shown}

    def assert_draws_its_code(self):
        assert self.error == ""
        steps, rates = self.curves[self.control("schedule").value]
        copied = eval(self.code[0], {"schedules": schedules})
        # In the explorer's own shape, so that JAX has nothing new to compile.
        padded = np.resize(steps, 2**14)
        np.testing.assert_array_equal(rates, np.asarray(copied(padded))[: len(steps)])
        assert np.isfinite(rates).all()


def _text(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))

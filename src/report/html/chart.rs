//! A chart in SVG. Positions are percentages, so the chart fits any width while its text and symbols keep their size.

use std::fmt::Display;

use super::Part;
use super::axis::Axis;
use super::element::{Element, tag};
use crate::host::size::{MIB, show};

/// The style sheet has this many colours, and [`symbol`] has as many shapes.
pub(crate) const STYLES: usize = 6;
/// A memory limit above this many times the largest value is only named in the legend. Drawing it would flatten the
/// curves.
const MAX_LIMIT_RATIO: u64 = 4;
/// A line passes through all of its points, but at most this many of them get a symbol.
const MAX_SYMBOLS: usize = 64;

pub(crate) struct Chart {
    x: Axis,
    y: Axis,
    /// The lines and areas, which stretch with the chart.
    paths: Vec<Element>,
    /// The symbols and labels, which keep their size.
    marks: Vec<Element>,
    legend: Vec<Element>,
}

pub(crate) struct Point {
    pub x: f64,
    pub y: f64,
    pub tooltip: String,
}

impl Chart {
    pub fn new(x: Axis, y: Axis) -> Self {
        Self { x, y, paths: Vec::new(), marks: Vec::new(), legend: Vec::new() }
    }

    /// A chart for sizes up to `largest_bytes` that also shows the memory limit. Returns the chart, the number of bytes
    /// in one unit of its y axis, and that unit's name.
    pub fn for_memory(x: Axis, largest_bytes: u64, limit_bytes: Option<u64>) -> (Self, f64, &'static str) {
        let is_drawn = |limit: &u64| limit / MAX_LIMIT_RATIO <= largest_bytes;
        let top = largest_bytes.max(limit_bytes.filter(is_drawn).unwrap_or(0));
        let (unit, unit_name) = if top < MIB { (1024.0, "KiB") } else { (MIB as f64, "MiB") };
        let mut chart = Self::new(x, Axis::linear([top as f64 / unit].into_iter()));
        match limit_bytes {
            Some(limit) if is_drawn(&limit) => {
                let y = chart.svg_y(limit as f64 / unit);
                chart.marks.push(line(["0", &y, "100%", &y]).class("limit"));
                chart.add_to_legend(&format!("limit {}", show(limit)), [line([-11, 0, 11, 0]).class("limit")]);
            }
            Some(limit) => {
                let arrow = tag("path").class("limit").with("d", "M0 6v-12m-4 4l4-4l4 4");
                chart.add_to_legend(&format!("limit {}, above the scale", show(limit)), [arrow]);
            }
            None => {}
        }
        (chart, unit, unit_name)
    }

    /// Draws points joined by a line from left to right. A series without points is left out of the legend too.
    pub fn series(&mut self, name: &str, style: usize, mut points: Vec<Point>) {
        if points.is_empty() {
            return;
        }
        points.sort_by(|a, b| a.x.total_cmp(&b.x));
        // Once the styles are used up, they repeat with dashed lines.
        let class = format!("series-{}{}", style % STYLES, if style < STYLES { "" } else { " dashed" });
        let corners = self.svg_points(points.iter().map(|point| (point.x, point.y)));
        self.paths.push(tag("polyline").class(&class).with("points", corners));
        for point in points.iter().step_by(points.len().div_ceil(MAX_SYMBOLS)) {
            let anchor = tag("svg").class("point").with("x", self.svg_x(point.x)).with("y", self.svg_y(point.y));
            let tooltip = tag("title").text(&point.tooltip);
            self.marks.push(anchor.child(symbol(style).class(&class).child(tooltip)));
        }
        let stroke = tag("polyline").class(&class).with("points", "-11,0 11,0");
        self.add_to_legend(name, [stroke, symbol(style).class(&class)]);
    }

    /// Fills the area from 0 up to the points, behind the areas that were added before.
    pub fn area(&mut self, name: &str, class: &str, points: &[(f64, f64)]) {
        let (Some(&(first, _)), Some(&(last, _))) = (points.first(), points.last()) else { return };
        let corners = self.svg_points(points.iter().copied().chain([(last, 0.0), (first, 0.0)]));
        self.paths.insert(0, tag("polygon").class(class).with("points", corners).child(tag("title").text(name)));
        self.add_to_legend(name, [tag("path").class(class).with("d", "M-7-6h14v12h-14z")]);
    }

    /// Draws a labelled vertical line. Rows count up from the bottom, and labels in different rows never overlap.
    pub fn vertical_line(&mut self, class: &str, x: f64, row: i32, label: &str) {
        let text = self.label_beside(x, label).with("y", "100%").with("dy", -8 - 17 * row);
        let x = self.svg_x(x);
        self.marks.push(tag("g").class(class).child(line([&x, "0", &x, "100%"])).child(text));
    }

    /// Draws a labelled dot, with a line from it down to the x axis.
    pub fn pin(&mut self, class: &str, (x, y): (f64, f64), label: &str) {
        let text = self.label_beside(x, label).with("y", self.svg_y(y)).with("dy", -7);
        let (x, y) = (self.svg_x(x), self.svg_y(y));
        let dot = tag("circle").with("cx", &x).with("cy", &y).with("r", 4);
        self.marks.push(tag("g").class(class).children([line([&x, &y, &x, "100%"]), dot, text]));
    }

    /// Draws crosses above the plot, for things that have an x but no y. Each is given as its x and its tooltip.
    pub fn crosses(&mut self, name: &str, crosses: &[(f64, String)]) {
        let cross = || tag("path").class("cross").with("d", "M-4-4l8 8m0-8l-8 8");
        for (x, tooltip) in crosses {
            let anchor = tag("svg").class("failure").with("x", self.svg_x(*x)).with("y", -9);
            self.marks.push(anchor.child(cross().child(tag("title").text(tooltip))));
        }
        if !crosses.is_empty() {
            self.add_to_legend(name, [cross()]);
        }
    }

    /// Finishes the chart. `footer` goes under the plot, and is as wide as the x axis.
    pub fn figure(self, title: &str, unit: &str, footer: Element) -> Element {
        let y_ticks = self.y.ticks.iter().flat_map(|&tick| {
            let y = self.svg_y(tick);
            let label = tag("text").class("y").with("x", -8).with("y", &y).text(self.y.label(tick));
            [line(["0", &y, "100%", &y]).class(if tick == 0.0 { "zero" } else { "" }), label]
        });
        let x_ticks = self.x.ticks.iter().map(|&tick| {
            tag("text").class("x").with("x", self.svg_x(tick)).with("y", "100%").with("dy", 18).text(self.x.label(tick))
        });
        let axes = tag("g").class("axes").children(y_ticks).children(x_ticks);
        let paths = tag("svg").with("viewBox", "0 0 100 100").with("preserveAspectRatio", "none").children(self.paths);
        let plot = tag("svg").class("plot").with("role", "img").with("aria-label", format!("{title} ({unit})"));
        let plot = plot.child(axes).child(paths).children(self.marks);
        tag("figure")
            .child(tag("figcaption").child(tag("b").text(title)).text(" ").child(tag("span").text(self.y.title(unit))))
            .child(tag("ul").class("legend").children(self.legend))
            .child(tag("div").class("frame").child(plot).child(footer))
    }

    /// The title of the x axis, for use as the footer.
    pub fn x_title(&self, name: &str) -> Element {
        tag("p").class("x-title").text(self.x.title(name))
    }

    fn add_to_legend(&mut self, name: &str, shapes: impl IntoIterator<Item = Element>) {
        let sample = tag("svg").with("viewBox", "-11 -7 22 14").with("aria-hidden", "true").children(shapes);
        self.legend.push(tag("li").child(sample).text(name));
    }

    /// Makes a label on the side of `x` that has more room.
    fn label_beside(&self, x: f64, label: &str) -> Element {
        let (anchor, shift) = if self.x.percent(x) > 50.0 { ("end", -6) } else { ("start", 6) };
        tag("text").with("x", self.svg_x(x)).with("dx", shift).with("text-anchor", anchor).text(label)
    }

    /// The distance from the left edge, as an SVG percentage.
    fn svg_x(&self, x: f64) -> String {
        format!("{:.2}%", self.x.percent(x))
    }

    /// The distance from the top edge, as an SVG percentage.
    fn svg_y(&self, y: f64) -> String {
        format!("{:.2}%", 100.0 - self.y.percent(y))
    }

    /// The value of the `points` attribute of a polyline or a polygon.
    fn svg_points(&self, points: impl Iterator<Item = (f64, f64)>) -> String {
        points.map(|(x, y)| format!("{:.2},{:.2} ", self.x.percent(x), 100.0 - self.y.percent(y))).collect()
    }
}

/// A chart with a line for each named series of (x, y) points. The points may come in any order.
pub(crate) fn line_chart(title: &str, x_label: &str, y_label: &str, series: Vec<(String, Vec<(f64, f64)>)>) -> Part {
    let all_points = || series.iter().flat_map(|(_, points)| points);
    if all_points().next().is_none() {
        return Part::Lines(Vec::new());
    }
    let x_axis = Axis::for_counts(all_points().map(|(x, _)| *x));
    let y_axis = Axis::for_measurements(all_points().map(|(_, y)| *y));
    let mut chart = Chart::new(x_axis, y_axis);
    for (style, (name, points)) in series.iter().enumerate() {
        let point = |&(x, y): &(f64, f64)| Point { x, y, tooltip: format!("{name}, {x_label} {x}: {y:.3} {y_label}") };
        chart.series(name, style, points.iter().filter(|(_, y)| y.is_finite()).map(point).collect());
    }
    let footer = chart.x_title(x_label);
    Part::Figure(chart.figure(title, y_label, footer))
}

fn line([x1, y1, x2, y2]: [impl Display; 4]) -> Element {
    tag("line").with("x1", x1).with("y1", y1).with("x2", x2).with("y2", y2)
}

/// Series differ in shape as well as in colour.
fn symbol(style: usize) -> Element {
    const SHAPES: [&str; STYLES] = [
        "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
        "M-3.2-3.2h6.4v6.4h-6.4z",
        "M0-4.5L4.5 3.5h-9z",
        "M0-5L5 0L0 5L-5 0z",
        "M0 4.5L4.5-3.5h-9z",
        "M-4.5-1.5h3v-3h3v3h3v3h-3v3h-3v-3h-3z",
    ];
    tag("path").with("d", SHAPES[style % STYLES])
}

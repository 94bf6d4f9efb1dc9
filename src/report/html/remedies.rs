//! The chart of a batch's remedies: the memory that each needs against the time of its update.

use super::axis::Axis;
use super::chart::{Chart, Point};
use super::element::{Element, tag};
use crate::host::size::show;
use crate::report::job::duration;
use crate::runner::Shortfall;

/// `None` unless there are two times to compare.
pub(in crate::report) fn figure(shortfall: &Shortfall, limit_bytes: Option<u64>, title: &str) -> Option<Element> {
    let remedies = shortfall.remedies.iter().filter_map(|it| Some((it.label(), it.step_seconds?, it.needed_bytes)));
    let mut points: Vec<_> = remedies.collect();
    let largest_bytes = points.iter().map(|&(.., bytes)| bytes).max()?.max(shortfall.needed_bytes.unwrap_or(0));
    points.extend(
        shortfall.step_seconds.zip(shortfall.needed_bytes).map(|(seconds, bytes)| ("no change".into(), seconds, bytes)),
    );

    points.get(1)?;
    let x_axis = Axis::linear(points.iter().map(|&(_, seconds, _)| seconds));
    let (mut chart, unit, unit_name) = Chart::for_memory(x_axis, largest_bytes, limit_bytes);
    for (style, (name, seconds, bytes)) in points.into_iter().enumerate() {
        let tooltip = format!("{name}: {}, {} an update", show(bytes), duration(seconds));
        chart.series(&name, style, vec![Point { x: seconds, y: bytes as f64 / unit, tooltip }]);
    }
    let footer = chart.x_title("seconds for an update");
    Some(tag("div").class("charts remedies").child(chart.figure(
        title,
        &format!("{unit_name} needed, estimated"),
        footer,
    )))
}

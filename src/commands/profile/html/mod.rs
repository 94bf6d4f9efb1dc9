//! The parts of a profile that only the HTML page has: the headline tiles, the timeline and the breakdown.

mod breakdown;
mod timeline;

use super::analysis::Analysis;
use crate::host::size::show;
use crate::report::Part;
use crate::report::html::element::tag;
use crate::report::html::tile;

pub(super) fn figures(analysis: &Analysis, limit_bytes: Option<u64>) -> Vec<Part> {
    let Some(snapshot) = &analysis.snapshot else { return Vec::new() };
    let (total_label, breakdown_heading) = if snapshot.out_of_memory {
        ("Held when it ran out", "What was alive when memory ran out")
    } else {
        ("Peak allocated", "What is alive at the peak")
    };
    let when = match snapshot.step {
        0 => format!("in {}", snapshot.phase),
        step => format!("in {}, step {step}", snapshot.phase),
    };
    let failed_request = snapshot.failed_request.as_ref().map(|request| {
        let shape = request.shape_and_dtype().unwrap_or_default();
        tile("No room for", &show(request.bytes), &shape)
    });
    let tiles = [
        snapshot.allocator_bytes.map(|bytes| tile(total_label, &show(bytes), &when)),
        failed_request,
        analysis.reserved_bytes().map(|bytes| tile("Peak reserved", &show(bytes), "")),
        limit_bytes.map(|limit| tile("Memory limit", &show(limit), "for the allocator")),
    ];

    let mut parts = vec![Part::Figure(tag("div").class("tiles").children(tiles.into_iter().flatten()))];
    if analysis.has_whole_timeline() {
        parts.extend(timeline::figure(analysis, limit_bytes).map(Part::Figure));
    }
    if !snapshot.tensors.is_empty() {
        parts.extend([Part::Heading(breakdown_heading.into()), Part::Figure(breakdown::figure(snapshot))]);
    }
    parts
}

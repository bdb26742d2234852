//! One measure over message size, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::figures::{Figures, Measure, Summary, size_name};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(120, 120, 120),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];

pub fn draw(figures: &Figures, measure: &Measure, file: &Path) -> Result<()> {
    // A logarithmic axis has no place for an empty message.
    let points = |peer: &str| -> Vec<_> {
        let rows = measure.sizes.range(1..);
        rows.filter_map(|(size, row)| Some((*size as f64, Summary::of(row.get(peer)?).median))).collect()
    };
    let all: Vec<_> = figures.peers.iter().flat_map(|(peer, _)| points(peer)).collect();
    let range = |values: Vec<f64>| {
        values.iter().copied().fold(f64::MAX, f64::min) / 1.5
            ..values.iter().copied().fold(0.0, f64::max) * 1.5
    };
    let (sizes, values) = all.into_iter().unzip();

    let canvas = SVGBackend::new(file, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(format!("{} on {}", measure.name, figures.place), ("sans-serif", 20))
        .margin(12)
        .margin_right(30)
        .x_label_area_size(40)
        .y_label_area_size(80)
        .build_cartesian_2d(range(sizes).log_scale().base(2.0), range(values).log_scale())?;
    let plain = |value: &f64| format!("{}", (value * 100.0).round() / 100.0);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_desc("message size")
        .y_desc(&measure.unit)
        .x_label_formatter(&|size| size_name(size.round() as u64))
        .y_label_formatter(&plain)
        .draw()?;
    for ((peer, _), colour) in figures.peers.iter().zip(COLOURS.into_iter().cycle()) {
        if points(peer).is_empty() {
            continue;
        }
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(peer), style).point_size(3))?
            .label(*peer)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    chart
        .configure_series_labels()
        .background_style(WHITE.mix(0.8))
        .position(SeriesLabelPosition::LowerRight)
        .draw()?;
    Ok(canvas.present()?)
}

//! L0's traps by depth, as SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::view::Row;

/// Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

pub fn css_colour(series: usize) -> String {
    let RGBColor(red, green, blue) = colour(series);
    format!("rgb({red} {green} {blue})")
}

/// One line per series, on a log scale. The picture holds no text from a result file.
pub fn traps_by_depth(series: &[Vec<&Row>]) -> Result<String> {
    const FEWEST_TRAPS: f64 = 0.01;
    let point = |row: &&Row| {
        (
            row.run.depth as f64,
            row.run.l0().traps_per_op.max(FEWEST_TRAPS),
        )
    };
    let points = || series.iter().flatten().map(point);
    let deepest = points().map(|(depth, _)| depth).fold(1.0, f64::max);
    let decades = || points().map(|(_, traps)| traps.log10().floor());
    let (low, high) = (
        decades().fold(0.0, f64::min),
        decades().fold(0.0, f64::max) + 1.0,
    );

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (420, 290)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(56)
            .build_cartesian_2d(
                0.5..deepest + 0.5,
                (10f64.powf(low)..10f64.powf(high)).log_scale(),
            )?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .light_line_style(BLACK.mix(0.05))
            .label_style(("sans-serif", 16))
            .x_labels(
                series
                    .iter()
                    .flatten()
                    .map(|row| row.run.depth)
                    .max()
                    .unwrap_or(1)
                    + 1,
            )
            .x_label_formatter(&|depth| {
                if depth.fract() == 0.0 {
                    format!("L{depth}")
                } else {
                    String::new()
                }
            })
            .y_labels(6)
            .y_label_formatter(&|traps| format!("{}", (traps * 100.0).round() / 100.0))
            .x_desc("where the work runs")
            .y_desc("L0 traps per operation")
            .draw()?;
        for (index, rows) in series.iter().enumerate() {
            let line = LineSeries::new(
                rows.iter().map(point),
                colour(index).filled().stroke_width(2),
            );
            chart.draw_series(line.point_size(4))?;
        }
        area.present()?;
    }
    Ok(svg)
}

//! Costs by depth, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::view::{Row, gather, sections};
use super::{Results, Run};
use crate::progress::printable;

/// Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

pub fn css_colour(series: usize) -> String {
    let RGBColor(red, green, blue) = colour(series);
    format!("rgb({red} {green} {blue})")
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// What a panel plots, and its name.
type Quantity<'a> = (fn(&Run) -> f64, &'a str);

const TRAPS: Quantity = (|run| run.l0().traps_per_op, "L0 traps per operation");
const FONT: &str = "sans-serif";

/// One line per series, on a log scale. The picture holds no text from a result file.
pub fn traps_by_depth(series: &[Vec<&Row>]) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (420, 290)).into_drawing_area();
        let coloured: Vec<_> = series.iter().map(Vec::as_slice).enumerate().collect();
        panel(&area, &coloured, TRAPS, "where the work runs")?;
        area.present()?;
    }
    Ok(svg)
}

/// Traps and time by depth for every workload, under one legend.
pub fn overview(files: &[Results]) -> Result<String> {
    const PANEL: (u32, u32) = (270, 210);
    const LINE: u32 = 22;
    let sections = sections(files);
    let [section] = &sections[..] else {
        anyhow::bail!("one picture cannot hold several hosts or clocks; give the files of one");
    };
    let rows = section.groups.iter().flat_map(|group| &group.rows);
    let names = gather(rows, |row| &row.label);
    let names: Vec<_> = names.iter().map(|rows| rows[0].label.as_str()).collect();
    let lines_of_panels = section.groups.len().div_ceil(2);
    let header_height = LINE * u32::try_from(names.len().div_ceil(2) + 2)?;
    let height = header_height + PANEL.1 * u32::try_from(lines_of_panels)?;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (4 * PANEL.0, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let (header, body) = area.split_vertically(header_height);
        let (note, legend) = header.split_vertically(LINE + LINE / 2);
        note.draw_text(section.clock_note(), &(FONT, 18).into(), (10, 8))?;
        let places = legend.split_evenly((names.len().div_ceil(2), 2));
        for (index, (name, place)) in names.iter().zip(places).enumerate() {
            place.draw(&Circle::new((18, 7), 6, colour(index).filled()))?;
            place.draw_text(&printable(name), &(FONT, 18).into(), (32, 0))?;
        }

        let time: Quantity = (|run| run.ns_per_op / 1e3, section.environment.clock.unit());
        let panels = body.split_evenly((lines_of_panels, 4));
        for (group, pair) in section.groups.iter().zip(panels.chunks(2)) {
            let series = gather(&group.rows, |row| &row.label);
            let place = |rows: &[&Row]| names.iter().position(|name| *name == rows[0].label);
            let coloured = series
                .iter()
                .map(|rows| (place(rows).unwrap_or(0), &rows[..]));
            let coloured: Vec<_> = coloured.collect();
            let workload = printable(&group.rows[0].run.workload);
            panel(&pair[0], &coloured, (TRAPS.0, "L0 traps"), &workload)?;
            panel(&pair[1], &coloured, time, &workload)?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// Each series comes with the number of its colour.
fn panel(
    area: &Area,
    series: &[(usize, &[&Row])],
    quantity: Quantity,
    caption: &str,
) -> Result<()> {
    const SMALLEST: f64 = 0.001;
    let (value, name) = quantity;
    let point = |row: &&Row| (row.run.depth as f64, value(row.run).max(SMALLEST));
    let rows = || series.iter().flat_map(|(_, rows)| rows.iter());
    let deepest = rows().map(|row| row.run.depth).max().unwrap_or(1);
    let decades = || rows().map(|row| point(row).1.log10().floor());
    let low = decades().fold(f64::MAX, f64::min);
    let high = decades().fold(f64::MIN, f64::max) + 1.0;

    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(62)
        .build_cartesian_2d(
            0.5..deepest as f64 + 0.5,
            (10f64.powf(low)..10f64.powf(high)).log_scale(),
        )?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .label_style((FONT, 16))
        .x_labels(deepest + 1)
        .x_label_formatter(&|depth| match depth.fract() {
            0.0 => format!("L{depth}"),
            _ => String::new(),
        })
        .y_labels(6)
        .y_label_formatter(&|value| match *value {
            1e6.. => format!("{}M", value / 1e6),
            1e3.. => format!("{}k", value / 1e3),
            _ => format!("{}", (value * 1e3).round() / 1e3),
        })
        .x_desc(caption)
        .y_desc(name)
        .draw()?;
    for (index, rows) in series {
        let style = colour(*index).filled().stroke_width(2);
        chart.draw_series(LineSeries::new(rows.iter().map(point), style).point_size(3))?;
    }
    Ok(())
}

//! Results as one page that needs no other file and no script.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plot::{css_colour, traps_by_depth};
use super::tables::{Grid, spread, summary, traps};
use super::view::{Group, Row, figure, gather, ranked, sections};
use super::{Clock, Results};

const TITLE: &str = "What nested guests cost";
const MAIN_ENTRIES: usize = 12;

pub fn render(files: &[Results]) -> Result<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (TITLE) }
            style { (PreEscaped(include_str!("report.css"))) }
            h1 { (TITLE) }
            @for section in sections(files) {
                h2 { (section.heading()) }
                p.note { (section.clock_note()) }
                @for note in section.footnotes() { p.note { (note) } }
                @for group in &section.groups { (workload(group, section.environment.clock)?) }
            }
        }
    };
    Ok(page.into_string())
}

fn workload(group: &Group, clock: Clock) -> Result<Markup> {
    let series = gather(&group.rows, |row| &row.label);
    let colour = |row: &Row| {
        let position = series.iter().position(|rows| rows[0].label == row.label);
        css_colour(position.unwrap_or(0))
    };
    let side_by_side = |caption: String, rows: &[&Row], value: fn(&Row) -> (f64, String)| {
        let bar = |row: &&Row| {
            let (length, text) = value(row);
            Bar {
                name: row.label.clone(),
                length,
                text,
                colour: colour(row),
            }
        };
        bars(&caption, &rows.iter().map(bar).collect::<Vec<_>>())
    };
    Ok(html! {
        h3 { (group.title) }
        (table(&summary(group, clock)))
        @if let Some(grid) = spread(group, clock) { (table(&grid)) }
        div.overview {
            figure {
                (PreEscaped(traps_by_depth(&series)?))
                figcaption.legend {
                    @for rows in &series {
                        span { i style={ "background:" (colour(rows[0])) } {} (rows[0].label) }
                    }
                }
            }
            div.panels {
                @for rows in gather(&group.rows, |row| row.run.depth) {
                    @let depth = rows[0].run.depth;
                    (side_by_side(format!("Depth {depth}: L0 traps"), &rows, |row| {
                        (row.run.l0().traps_per_op, traps(&row.run.levels[0]))
                    }))
                    (side_by_side(format!("Depth {depth}: {}", clock.unit()), &rows, |row| {
                        (row.run.ns_per_op, figure(row.run.ns_per_op / 1e3))
                    }))
                }
            }
        }
        @for (index, row) in group.rows.iter().enumerate() {
            details open[index + 1 == group.rows.len()] {
                summary { "Each level's traps at depth " (row.run.depth) ", " (row.label) }
                div.panels { (levels(row, &colour(row))) }
                @if let Some(configuration) = &row.run.vmm_configuration {
                    p { (row.run.vmm) ": " code { (configuration) } }
                }
            }
        }
    })
}

fn levels(row: &Row, colour: &str) -> Markup {
    let bar = |(name, length): (&str, f64)| Bar {
        name: name.into(),
        length,
        text: figure(length),
        colour: colour.into(),
    };
    html! {
        @for level in &row.run.levels {
            @if !level.counts.complete {
                p { "L" (level.level) "'s counts are partial, and have no breakdown." }
            }
            @for (kind, rates) in level.counts.breakdowns() {
                @let main: Vec<_> = ranked(rates).into_iter().take(MAIN_ENTRIES).map(bar).collect();
                @if !main.is_empty() { (bars(&format!("L{} {kind}", level.level), &main)) }
            }
        }
    }
}

struct Bar {
    name: String,
    length: f64,
    text: String,
    colour: String,
}

/// A bar chart on a linear scale from zero. Built from text, it reflows on a narrow screen.
fn bars(caption: &str, bars: &[Bar]) -> Markup {
    let longest = bars
        .iter()
        .map(|bar| bar.length)
        .fold(f64::MIN_POSITIVE, f64::max);
    html! {
        figure.bars {
            figcaption { (caption) }
            @for bar in bars {
                span { (bar.name) }
                i style=(format!("width:{:.1}%;background:{}", 100.0 * bar.length / longest, bar.colour)) {}
                b { (bar.text) }
            }
        }
    }
}

fn table(grid: &Grid) -> Markup {
    html! {
        div.scroll {
            table {
                tr { @for cell in &grid.header { th { (cell) } } }
                @for row in &grid.rows { tr { @for cell in row { td { (cell) } } } }
            }
        }
    }
}

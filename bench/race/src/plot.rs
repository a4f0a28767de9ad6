//! Draws the sweep: at each size, how many times better Cambric is than the best rival.

use std::error::Error;

use plotters::prelude::*;

use crate::heat::Heat;
use crate::judge::Placement;
use crate::rows::{Row, SWEEP};

const PATH: &str = "target/race/sweep.svg";
const SERIES: [(&str, RGBColor); 3] = [
    ("latency", RGBColor(0, 114, 178)),
    ("one-way", RGBColor(213, 94, 0)),
    ("both-ways", RGBColor(0, 158, 115)),
];

/// Does nothing unless some of the sweep has run.
pub(crate) fn draw_sweep(rows: &[Row], heats: &[Heat]) -> Result<(), Box<dyn Error>> {
    if !rows.iter().any(|row| row.name.starts_with(SWEEP)) {
        return Ok(());
    }
    let page = SVGBackend::new(PATH, (900, 600)).into_drawing_area();
    page.fill(&WHITE)?;
    let cases = Placement::BOTH.into_iter().flat_map(|it| [(it, "hot"), (it, "cold")]);
    for (panel, (placement, buffers)) in page.split_evenly((2, 2)).iter().zip(cases) {
        let (sizes, leads) = (2.0..1e8, 0.0..3.0);
        let mut chart = ChartBuilder::on(panel)
            .caption(format!("{placement:?} CPUs, {buffers} buffers"), ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(45)
            .build_cartesian_2d(sizes.clone().log_scale(), leads)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_label_formatter(&|size| format!("{size:e}"))
            .x_desc("bytes")
            .y_desc("times better than the best rival")
            .draw()?;
        chart.draw_series(LineSeries::new([(sizes.start, 1.0), (sizes.end, 1.0)], BLACK))?;
        for (name, colour) in SERIES {
            let (prefix, style) = (format!("{SWEEP}-{buffers}-{name}-"), colour.stroke_width(2));
            let points =
                rows.iter().filter(|row| row.name.starts_with(&prefix)).filter_map(|row| {
                    let (_, comparison) = Heat::of(row, heats).hardest(row, placement)?;
                    Some((row.workload.size as f64, comparison.lead.median))
                });
            chart
                .draw_series(
                    LineSeries::new(points, colour.filled().stroke_width(2)).point_size(2),
                )?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).draw()?;
    }
    page.present()?;
    println!("\nThe sweep is drawn in {PATH}.");
    Ok(())
}

//! The outcomes as SVG: a panel for each test, with size across and the figure up.

use std::error::Error;
use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::bench::Outcome;
use crate::quantity::{number_text, size_text};

const PANEL: (u32, u32) = (720, 320);
const COLOURS: [RGBColor; 2] = [RGBColor(31, 95, 168), RGBColor(200, 101, 27)];

/// The whole numbers just outside some values.
fn around(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let (least, most) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN, f64::max));
    least.floor()..most.ceil().max(least.floor() + 1.0)
}

fn draw(
    panel: &DrawingArea<SVGBackend<'_>, Shift>,
    outcomes: &[Outcome],
) -> Result<(), Box<dyn Error>> {
    let mut outcomes = outcomes.to_vec();
    outcomes.sort_by_key(|outcome| outcome.workload.size);
    let (test, route) = (outcomes[0].workload.test, outcomes[0].route);
    // Times span decades, and so get a logarithmic axis; rates start from zero.
    let is_time = !test.unit().ends_with("/s");
    let point = |outcome: &Outcome, value: f64| {
        // An empty message is drawn one doubling below a single byte.
        let octave = (outcome.workload.size as f64).max(0.5).log2();
        (octave, if is_time { value.max(1e-9).log10() } else { value })
    };
    let medians = Vec::from_iter(outcomes.iter().map(|it| point(it, it.value)));
    let tails =
        Vec::from_iter(outcomes.iter().filter_map(|it| Some(point(it, it.percentiles?[2]))));
    let points = medians.iter().chain(&tails);
    let (across, up) = (around(points.clone().map(|it| it.0)), around(points.map(|it| it.1)));
    let mut chart = ChartBuilder::on(panel)
        .caption(format!("{} on {route}, {}", test.name(), test.unit()), ("sans-serif", 18))
        .margin(25)
        .x_label_area_size(25)
        .y_label_area_size(50)
        .build_cartesian_2d(across, if is_time { up } else { 0.0..up.end })?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|&x| {
            if x.fract() == 0.0 { size_text(x.exp2() as u64) } else { String::new() }
        })
        .y_label_formatter(&|&y| number_text(if is_time { 10_f64.powf(y) } else { y }))
        .draw()?;
    for ((name, points), colour) in [("median", medians), ("p99", tails)].into_iter().zip(COLOURS) {
        let style = colour.stroke_width(2);
        if !points.is_empty() {
            chart
                .draw_series(LineSeries::new(points, style.filled()).point_size(3))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw()?)
}

pub(crate) fn render(outcomes: &[Outcome]) -> Result<String, Box<dyn Error>> {
    let tests = Vec::from_iter(outcomes.chunk_by(|a, b| a.workload.test == b.workload.test));
    let (mut svg, size) = (String::new(), (PANEL.0, PANEL.1 * tests.len() as u32));
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    for (panel, outcomes) in page.split_evenly((tests.len(), 1)).into_iter().zip(tests) {
        draw(&panel, outcomes)?;
    }
    page.present()?;
    drop(page);
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Test::{Bandwidth, Latency};
    use crate::report::sample;

    fn dots(outcomes: &[Outcome]) -> Vec<[u32; 2]> {
        let svg = render(outcomes).unwrap();
        let place = |dot: &str| [1, 3].map(|at| dot.split('"').nth(at).unwrap().parse().unwrap());
        svg.split("<circle").skip(1).map(place).collect()
    }

    #[test]
    fn points_are_placed_by_size_and_by_the_logarithm_of_a_time() {
        let times = [(1024, 10.0), (0, 0.1), (32, 1.0)].map(|(size, us)| sample(Latency, size, us));
        let [empty, middle, long, ..] = dots(&times)[..] else { panic!() };
        assert!(empty[0] < middle[0] && middle[0] < long[0]);
        assert!((empty[1] - middle[1]).abs_diff(middle[1] - long[1]) <= 1);
    }

    #[test]
    fn one_point_or_a_figure_of_zero_stays_in_its_panel() {
        let dots = dots(&[sample(Latency, 8, 1.0), sample(Bandwidth, 0, 0.0)]);
        let panels = Vec::from_iter(dots.iter().map(|[x, y]| (x / PANEL.0, y / PANEL.1)));
        assert_eq!(panels, [(0, 0), (0, 0), (0, 1), (0, 1)]);
    }
}

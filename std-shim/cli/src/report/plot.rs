//! The outcomes as SVG: a panel for each test, with size across and the figure up.

use crate::bench::Outcome;
use crate::quantity::size_text;

const WIDTH: f64 = 720.0;
const PANEL_HEIGHT: f64 = 320.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 40.0;
const TOP: f64 = 45.0;
const BOTTOM: f64 = PANEL_HEIGHT - 40.0;
const MEDIAN_COLOUR: &str = "#1f5fa8";
const TAIL_COLOUR: &str = "#c8651b";

/// Maps figures onto the page.
struct Axis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
}

impl Axis {
    /// Times span decades, and so get a logarithmic axis; rates start from zero.
    fn covering(values: impl Iterator<Item = f64> + Clone, is_time: bool) -> Self {
        let most = values.clone().fold(1e-9, f64::max);
        if is_time {
            let least = values.fold(most, f64::min).max(1e-9).log10().floor() as i32;
            let decades = least..=(most.log10().ceil() as i32).max(least + 1);
            return Self {
                ticks: decades.map(|power| 10_f64.powi(power)).collect(),
                is_logarithmic: true,
            };
        }
        let decade = 10_f64.powf(most.log10().floor());
        let steps = [0.2, 0.5, 1.0].map(|step| step * decade);
        let step = steps.into_iter().find(|step| most / step <= 6.0).unwrap_or(2.0 * decade);
        let ticks =
            (0..=(most / step).ceil() as u32).map(|count| f64::from(count) * step).collect();
        Self { ticks, is_logarithmic: false }
    }

    fn y(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.max(1e-9).log10() } else { value };
        let (first, last) = (scale(self.ticks[0]), scale(self.ticks[self.ticks.len() - 1]));
        BOTTOM - (scale(value) - first) / (last - first) * (BOTTOM - TOP)
    }
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(
        "<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\" fill=\"{colour}\">{words}</text>\n"
    )
}

fn rule((x1, y1): (f64, f64), (x2, y2): (f64, f64)) -> String {
    format!("<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" stroke=\"#ddd\"/>\n")
}

fn series(points: impl Iterator<Item = (f64, f64)>, colour: &str) -> String {
    let dot = |(x, y)| format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\" fill=\"{colour}\"/>\n");
    let (line, dots): (String, String) =
        points.map(|(x, y)| (format!("{x:.1},{y:.1} "), dot((x, y)))).unzip();
    format!(
        "<polyline points=\"{line}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>\n{dots}"
    )
}

fn panel(outcomes: &[Outcome]) -> String {
    let mut outcomes = outcomes.to_vec();
    outcomes.sort_by_key(|outcome| outcome.workload.size);
    let (test, route) = (outcomes[0].workload.test, outcomes[0].route);
    let tail = |outcome: &Outcome| outcome.percentiles.map(|[.., p99]| p99);
    let values =
        outcomes.iter().map(|outcome| outcome.value).chain(outcomes.iter().filter_map(tail));
    let axis = Axis::covering(values, !test.unit().ends_with("/s"));
    // An empty message is drawn one doubling below a single byte.
    let octave = |outcome: &Outcome| (outcome.workload.size as f64).max(0.5).log2();
    let (first, last) = (octave(&outcomes[0]), octave(&outcomes[outcomes.len() - 1]));
    let across = |outcome: &Outcome| {
        if last > first { (octave(outcome) - first) / (last - first) } else { 0.5 }
    };
    let x = |outcome: &Outcome| LEFT + across(outcome) * (RIGHT - LEFT);

    let mut svg =
        text(LEFT, 25.0, "start", "#222", &format!("{} on {route}, {}", test.name(), test.unit()));
    svg += &text(RIGHT - 50.0, 25.0, "end", MEDIAN_COLOUR, "median");
    svg += &text(
        RIGHT,
        25.0,
        "end",
        TAIL_COLOUR,
        if tail(&outcomes[0]).is_some() { "p99" } else { "" },
    );
    for &tick in &axis.ticks {
        let y = axis.y(tick);
        svg += &rule((LEFT, y), (RIGHT, y));
        svg += &text(LEFT - 8.0, y + 4.0, "end", "#555", &(tick as f32).to_string());
    }
    let mut clear_from = 0.0;
    for outcome in &outcomes {
        let x = x(outcome);
        if x >= clear_from {
            svg += &rule((x, TOP), (x, BOTTOM));
            svg +=
                &text(x, BOTTOM + 20.0, "middle", "#555", &size_text(outcome.workload.size as u64));
            clear_from = x + 60.0;
        }
    }
    let tails = outcomes.iter().filter_map(|outcome| Some((x(outcome), axis.y(tail(outcome)?))));
    svg += &series(tails, TAIL_COLOUR);
    svg + &series(outcomes.iter().map(|outcome| (x(outcome), axis.y(outcome.value))), MEDIAN_COLOUR)
}

pub(crate) fn render(outcomes: &[Outcome]) -> String {
    let mut height = 0.0;
    let mut panels = String::new();
    for outcomes in outcomes.chunk_by(|a, b| a.workload.test == b.workload.test) {
        panels += &format!("<g transform=\"translate(0 {height})\">\n{}</g>\n", panel(outcomes));
        height += PANEL_HEIGHT;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" \
         font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{panels}</svg>\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Test::{Bandwidth, Latency};
    use crate::report::sample;

    #[test]
    fn points_are_placed_by_size_and_value() {
        let svg = render(&[sample(Latency, 1024, 1.0), sample(Latency, 0, 0.1)]);
        assert!(svg.contains("points=\"70.0,280.0 680.0,162.5 \""), "{svg}");
    }

    #[test]
    fn one_point_or_a_figure_of_zero_stays_on_the_page() {
        let svg = render(&[sample(Latency, 8, 1.0), sample(Bandwidth, 0, 0.0)]);
        assert_eq!(svg.matches("<g ").count(), 2);
        assert!(!svg.contains("NaN") && !svg.contains("inf") && !svg.contains("=\"-"), "{svg}");
    }
}

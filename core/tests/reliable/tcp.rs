//! A model of a TCP sender, 25 ms away, whose datagrams share node 0's switch port.

use std::collections::VecDeque;
use std::time::Duration;

use cambric_hal::{Datagram, Instant, Path};
use cambric_hal_sim::{Fate, Lossy};

use crate::rig::{CHECKED, MS, Rig};

const NODE: u64 = 99;
const ONE_WAY: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Control {
    Reno,
    /// As in RFC 9438.
    Cubic,
}

pub(crate) struct Tcp {
    device: Lossy,
    control: Control,
    /// In datagrams.
    cwnd: f64,
    in_flight: usize,
    /// When the sender learns each datagram's fate, and whether it arrived.
    news: VecDeque<(Instant, bool)>,
    /// How many more fates belong to the window that last had a loss.
    recovering: usize,
    last_cut: Option<Cut>,
    pub(crate) arrived_bytes: usize,
}

struct Cut {
    at: Instant,
    /// The window that Cubic returns to, and the seconds which that takes.
    plateau: f64,
    seconds: f64,
    /// What Reno would have reached since.
    friendly: f64,
}

impl Tcp {
    pub(crate) fn new(rig: &Rig, control: Control) -> Self {
        Self {
            device: rig.network.lossy(NODE, CHECKED),
            control,
            cwnd: 10.0,
            in_flight: 0,
            news: VecDeque::new(),
            recovering: 0,
            last_cut: None,
            arrived_bytes: 0,
        }
    }

    pub(crate) fn run(&mut self, rig: &mut Rig, time: Duration) {
        rig.network.keep_trace(100);
        for _ in 0..time.as_millis() {
            let now = rig.network.now();
            while let Some((_, has_arrived)) = self.news.pop_front_if(|(at, _)| *at <= now) {
                self.learn(has_arrived, now);
            }
            for _ in 0..5 {
                for _ in 0..(self.cwnd as usize).saturating_sub(self.in_flight).min(4) {
                    let datagram = &[0; CHECKED.max_datagram][..];
                    self.device.send(&Path::Node(0), &[datagram.into()]).unwrap();
                    self.in_flight += 1;
                }
                self.device.flush();
                rig.pass(MS / 5);
            }
            let trace = rig.network.trace().into_iter();
            let own = trace.filter(|record| record.from == NODE && record.at > now);
            for record in own.filter(|it| matches!(it.fate, Fate::Arrived | Fate::Overflowed)) {
                self.news.push_back((record.at + ONE_WAY, record.fate == Fate::Arrived));
            }
        }
    }

    fn learn(&mut self, has_arrived: bool, now: Instant) {
        self.in_flight -= 1;
        self.arrived_bytes += usize::from(has_arrived) * CHECKED.max_datagram;
        if self.recovering > 0 {
            self.recovering -= 1;
        } else if has_arrived {
            self.grow(now);
        } else {
            let kept = if matches!(self.control, Control::Cubic) { 0.7 } else { 0.5 };
            let is_falling = self.last_cut.as_ref().is_some_and(|cut| self.cwnd < cut.plateau);
            let plateau = self.cwnd * if is_falling { 0.85 } else { 1.0 };
            self.cwnd = (self.cwnd * kept).max(2.0);
            let seconds = ((plateau - self.cwnd) / 0.4).cbrt();
            self.last_cut = Some(Cut { at: now, plateau, seconds, friendly: self.cwnd });
            self.recovering = self.in_flight;
        }
    }

    fn grow(&mut self, now: Instant) {
        self.cwnd += match (&mut self.last_cut, self.control) {
            (None, _) => 1.0,
            (Some(_), Control::Reno) => 1.0 / self.cwnd,
            (Some(cut), Control::Cubic) => {
                cut.friendly += 0.53 / self.cwnd;
                let past = now.since(cut.at).as_secs_f64() - cut.seconds;
                let target = (cut.plateau + 0.4 * past.powi(3)).max(cut.friendly);
                ((target - self.cwnd) / self.cwnd).clamp(0.0, 0.5)
            }
        };
    }
}

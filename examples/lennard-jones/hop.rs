//! Basin hopping on a Lennard-Jones cluster: `hop ATOMS SEED HOPS`.
//!
//! It prints the lowest energy as JSON, and writes that structure to `best.xyz`. It saves `state`
//! as it goes and continues from there, with the same result as an uninterrupted run.

use std::collections::VecDeque;
use std::error::Error;
use std::fs;

const TEMPERATURE: f64 = 0.8;
const STEP: f64 = 0.4;
/// A walk that has found nothing lower for this many hops starts anew, in another funnel.
const PATIENCE: u64 = 150;
const SAVE_EVERY: u64 = 100;
/// How many earlier steps the minimiser remembers.
const HISTORY: usize = 6;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn plus(a: &[f64], scale: f64, b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + scale * b).collect()
}

/// The energy and its gradient.
fn potential(x: &[f64]) -> (f64, Vec<f64>) {
    let (mut energy, mut gradient) = (0.0, vec![0.0; x.len()]);
    for i in (0..x.len()).step_by(3) {
        for j in (0..i).step_by(3) {
            let apart = [0, 1, 2].map(|axis| x[i + axis] - x[j + axis]);
            let r2 = 1.0 / dot(&apart, &apart);
            let r6 = r2 * r2 * r2;
            energy += 4.0 * r6 * (r6 - 1.0);
            for (axis, distance) in apart.into_iter().enumerate() {
                let slope = 24.0 * r6 * (1.0 - 2.0 * r6) * r2 * distance;
                gradient[i + axis] += slope;
                gradient[j + axis] -= slope;
            }
        }
    }
    (energy, gradient)
}

/// The L-BFGS estimate of the inverse Hessian, times the gradient.
fn uphill(gradient: &[f64], history: &VecDeque<(Vec<f64>, Vec<f64>)>) -> Vec<f64> {
    let (mut direction, mut weights) = (gradient.to_vec(), Vec::new());
    for (step, change) in history {
        let weight = dot(step, &direction) / dot(step, change);
        direction = plus(&direction, -weight, change);
        weights.push(weight);
    }
    let scale =
        history.front().map_or(0.01, |(step, change)| dot(step, change) / dot(change, change));
    direction.iter_mut().for_each(|it| *it *= scale);
    for ((step, change), weight) in history.iter().zip(weights).rev() {
        direction = plus(&direction, weight - dot(change, &direction) / dot(step, change), step);
    }
    direction
}

/// The bottom of the basin that `x` lies in, and its energy.
fn minimise(mut x: Vec<f64>) -> (f64, Vec<f64>) {
    let ((mut energy, mut gradient), mut history) = (potential(&x), VecDeque::new());
    for _ in 0..2000 {
        let direction = uphill(&gradient, &history);
        let longest = (0.5 / dot(&direction, &direction).sqrt()).min(1.0);
        let lengths = std::iter::successors(Some(longest), |length| Some(length / 4.0)).take(8);
        let mut trials =
            lengths.map(|length| plus(&x, -length, &direction)).map(|it| (potential(&it), it));
        let Some(((lower, slope), next)) = trials.find(|((trial, _), _)| *trial < energy) else {
            break;
        };
        let (step, change) = (plus(&next, -1.0, &x), plus(&slope, -1.0, &gradient));
        if dot(&step, &change) > 0.0 {
            history.push_front((step, change));
            history.truncate(HISTORY);
        }
        (x, energy, gradient) = (next, lower, slope);
        if dot(&gradient, &gradient) < 1e-8 {
            break;
        }
    }
    (energy, x)
}

/// All that the search needs in order to continue.
struct Search {
    random: u64,
    hops: u64,
    /// The hop at which this walk reached its lowest energy, and that energy.
    record: (u64, f64),
    current: Vec<f64>,
    best: Vec<f64>,
}

impl Search {
    fn new(atoms: usize, seed: u64) -> Self {
        let mut search = Self {
            random: seed,
            hops: 0,
            record: (0, 0.0),
            current: vec![0.0; 3 * atoms],
            best: Vec::new(),
        };
        search.start_anew();
        search.best = search.current.clone();
        search
    }

    /// From 0 to 1.
    fn draw(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }

    fn shaken(&mut self, x: Vec<f64>, reach: f64) -> Vec<f64> {
        x.into_iter().map(|it| it + reach * (2.0 * self.draw() - 1.0)).collect()
    }

    fn start_anew(&mut self) {
        let reach = 0.4 * (self.current.len() as f64).cbrt();
        (_, self.current) = minimise(self.shaken(vec![0.0; self.current.len()], reach));
        self.record = (self.hops, 0.0);
    }

    fn hop(&mut self) {
        self.hops += 1;
        let (energy, x) = minimise(self.shaken(self.current.clone(), STEP));
        if energy < potential(&self.best).0 {
            self.best = x.clone();
        }
        if self.draw() < ((potential(&self.current).0 - energy) / TEMPERATURE).exp() {
            self.current = x;
        }
        if energy < self.record.1 - 1e-4 {
            self.record = (self.hops, energy);
        } else if self.hops - self.record.0 > PATIENCE {
            self.start_anew();
        }
    }

    /// By rename, so that the file is whole whenever the program is stopped.
    fn save(&self) -> std::io::Result<()> {
        let floats = [&[self.record.1][..], &self.current, &self.best].concat();
        let words = [self.random, self.hops, self.record.0]
            .into_iter()
            .chain(floats.iter().map(|it| it.to_bits()));
        fs::write("state.new", Vec::from_iter(words.flat_map(u64::to_le_bytes)))?;
        fs::rename("state.new", "state")
    }

    fn load(bytes: &[u8], atoms: usize) -> Option<Self> {
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        let (&[random, hops, record_hop, record], rest) = words.split_first_chunk()?;
        let mut current = Vec::from_iter(rest.iter().copied().map(f64::from_bits));
        let best = (current.len() == 6 * atoms).then(|| current.split_off(3 * atoms))?;
        Some(Self { random, hops, record: (record_hop, f64::from_bits(record)), current, best })
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let numbers =
        std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<u64>, _>>()?;
    let [atoms, seed, hops] = numbers[..] else { return Err("usage: hop ATOMS SEED HOPS".into()) };
    let mut search = match fs::read("state") {
        Ok(bytes) => Search::load(&bytes, atoms as usize).ok_or("the file `state` is damaged")?,
        Err(_) => Search::new(atoms as usize, seed),
    };
    while search.hops < hops {
        search.hop();
        if search.hops.is_multiple_of(SAVE_EVERY) {
            search.save()?;
            if let Some(file) = std::env::var_os("GLEANER_PROGRESS") {
                fs::write(file, (search.hops as f64 / hops as f64).to_string())?;
            }
        }
    }
    let energy = potential(&search.best).0;
    let lines: String =
        search.best.chunks(3).map(|it| format!("Ar {} {} {}\n", it[0], it[1], it[2])).collect();
    fs::write("best.xyz", format!("{atoms}\n{energy:.6}\n{lines}"))?;
    println!("{{\"energy\": {energy:.6}}}");
    Ok(())
}

//! Latency by percentile, as an SVG with both axes logarithmic.

use crate::tools::client::printable;

const WIDTH: f64 = 760.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 350.0;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000",
];

/// Draws named curves, each of pairs of a percentile and milliseconds.
pub fn plot(title: &str, curves: &[(&str, &[(f64, f64)])]) -> String {
    let nines = |percentile: f64| (100.0 / (100.0 - percentile).max(1e-7)).log10().max(0.0);
    let decade = |ms: f64| ms.max(0.001).log10();
    let points = || curves.iter().flat_map(|(_, curve)| *curve);
    let widest = points()
        .map(|p| nines(p.0) - 0.01)
        .fold(1.0, f64::max)
        .ceil();
    let high = points().map(|p| decade(p.1)).fold(0.0, f64::max).ceil();
    let low = points()
        .map(|p| decade(p.1))
        .fold(high - 1.0, f64::min)
        .floor();
    let x = |nines: f64| LEFT + (RIGHT - LEFT) * nines / widest;
    let y = |decade: f64| BOTTOM - (BOTTOM - TOP) * (decade - low) / (high - low);
    let text = |x: f64, y: f64, anchor: &str, text: &str| {
        let text = printable(text).replace('&', "&amp;").replace('<', "&lt;");
        let text = text.replace('>', "&gt;");
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
    };
    let line = |path: String, colour: &str, width: u8| {
        format!(r#"<path d="M{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#)
    };

    let height = BOTTOM + 62.0 + 20.0 * curves.len().div_ceil(2) as f64;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(
            r#"<g font-size="15" font-weight="bold">{}</g>"#,
            text(LEFT, 28.0, "start", title)
        ),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 40.0, "middle", "percentile"),
        format!(
            r#"<g transform="rotate(-90)">{}</g>"#,
            text(-(TOP + BOTTOM) / 2.0, 20.0, "middle", "latency, ms")
        ),
    ];
    for power in low as i32..=high as i32 {
        for multiple in [1.0, 2.0, 5.0] {
            let ms = multiple * 10f64.powi(power);
            if decade(ms) > high + 1e-9 {
                break;
            }
            let (y, digits) = (y(decade(ms)), (-power).max(0) as usize);
            let colour = if multiple == 1.0 { "#ccc" } else { "#eee" };
            svg.push(line(format!("{LEFT} {y:.1}H{RIGHT}"), colour, 1));
            svg.push(text(LEFT - 8.0, y + 4.0, "end", &format!("{ms:.digits$}")));
        }
    }
    let tail = (0..=widest as i32).map(|n| (100.0 - 100.0 / 10f64.powi(n), (n - 2).max(0)));
    for (percentile, digits) in tail.chain([(50.0, 0)]) {
        let (x, digits) = (x(nines(percentile)), digits as usize);
        svg.push(line(format!("{x:.1} {TOP}V{BOTTOM}"), "#ccc", 1));
        svg.push(text(
            x,
            BOTTOM + 20.0,
            "middle",
            &format!("{percentile:.digits$}"),
        ));
    }
    for (index, ((name, curve), colour)) in curves.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let point = |p: &(f64, f64)| format!("{:.1} {:.1}", x(nines(p.0)), y(decade(p.1)));
        let path: Vec<String> = curve.iter().map(point).collect();
        svg.push(line(path.join("L"), colour, 2));
        let left = LEFT + (index % 2) as f64 * (RIGHT - LEFT) / 2.0;
        let top = BOTTOM + 62.0 + 20.0 * (index / 2) as f64;
        svg.push(line(format!("{left} {top}h24"), colour, 3));
        svg.push(text(left + 32.0, top + 4.0, "start", name));
    }
    svg.push("</svg>\n".into());
    svg.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_spans_the_axes_and_its_name_stays_text() {
        let svg = plot(
            "a <b> & c",
            &[("x", &[(0.0, 0.1), (90.0, 1.0), (99.0, 10.0)])],
        );
        assert!(svg.contains("M70.0 350.0L400.0 200.0L730.0 50.0"), "{svg}");
        assert!(svg.contains("a &lt;b&gt; &amp; c"));
    }
}

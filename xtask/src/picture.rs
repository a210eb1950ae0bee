//! A terminal session, drawn as an SVG.

const FONT_PX: usize = 13;
const LINE_PX: usize = 18;
const MARGIN_PX: usize = 16;
/// Longer lines wrap, as they would in a terminal.
const COLUMNS: usize = 124;

pub fn draw(session: &str) -> String {
    let mut rows = Vec::new();
    for line in session.trim().lines() {
        let characters: Vec<_> = line.chars().filter(|character| !character.is_control()).collect();
        let pieces = characters.chunks(COLUMNS).map(String::from_iter);
        rows.extend(pieces.chain(line.is_empty().then(String::new)).map(|text| (colour(line), text)));
    }
    // No common monospaced font is wider than five eighths of its size.
    let (width, height) = (COLUMNS * FONT_PX * 5 / 8 + 2 * MARGIN_PX, rows.len() * LINE_PX + 2 * MARGIN_PX);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"
 font-family="ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace" font-size="{FONT_PX}">
<title>A run of VAREK in a terminal</title>
<rect width="100%" height="100%" rx="8" fill="#161b22"/>
"##
    );
    for (row, (colour, text)) in rows.iter().enumerate().filter(|(_, (_, text))| !text.is_empty()) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let y = MARGIN_PX + row * LINE_PX + FONT_PX;
        svg += &format!(
            "<text x=\"{MARGIN_PX}\" y=\"{y}\" fill=\"{colour}\" xml:space=\"preserve\">{text}</text>\n"
        );
    }
    svg + "</svg>\n"
}

fn colour(line: &str) -> &'static str {
    match line {
        _ if line.starts_with("$ ") => "#7ee787",
        _ if line.starts_with("varek: ") => "#f2cc60",
        _ if line.ends_with("Permission denied") => "#ff7b72",
        _ => "#d0d7de",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_stays_text_and_long_lines_wrap() {
        let svg = draw(&format!("$ echo <b>&\x07\n\n{}y", "x".repeat(COLUMNS)));
        assert!(svg.contains(">$ echo &lt;b&gt;&amp;</text>") && svg.contains(">y</text>"), "{svg}");
        assert_eq!(svg.matches("<text").count(), 3);
    }
}

//! The little Markdown that the reference needs.

pub fn code(text: &str) -> String {
    format!("`{text}`")
}

/// A description as a table's cell. Outside backticks, a flag becomes code and `<id>` stays visible.
pub fn prose(text: &str) -> String {
    let word = |word: &str| match word.trim_end_matches(['.', ',', ';']) {
        flag if flag.starts_with("--") && flag.len() > 2 => code(flag) + &word[flag.len()..],
        _ => word.replace('<', "\\<").replace('*', "\\*").replace('~', "\\~").replace('$', "\\$"),
    };
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.split(' ').map(word).collect::<Vec<_>>().join(" "),
        _ => code(part),
    };
    text.replace('\n', " ").trim_end_matches('.').split('`').enumerate().map(part).collect()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let line = |cells: [String; N]| format!("| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
    let top = [line(header.map(str::to_owned)), "|---".repeat(N) + "|"];
    top.into_iter().chain(rows.into_iter().map(line)).collect::<Vec<_>>().join("\n")
}

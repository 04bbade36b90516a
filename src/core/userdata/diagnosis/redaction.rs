//! Makes text from a node safe to put in a status or a log.

const HIDDEN: &str = "***";

/// One line without terminal codes, control characters, bootstrap tokens or the logins in URLs.
pub fn redact(text: &str) -> String {
    let words: Vec<_> =
        printable(text).split_whitespace().map(|word| hide_tokens(&hide_logins(&hide_data(word)))).collect();
    words.join(" ")
}

fn printable(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            // A colour or cursor code ends at its first letter.
            '\x1b' if chars.next_if_eq(&'[').is_some() => drop(chars.find(char::is_ascii_alphabetic)),
            _ if c.is_whitespace() => kept.push(' '),
            // Unicode's bidirectional controls are dropped, because they reorder the text around them.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            _ if c.is_control() => {}
            _ => kept.push(c),
        }
    }
    kept
}

/// When Ignition fails it prints its config, where each file is a data URL.
fn hide_data(word: &str) -> String {
    match word.split_once("data:").filter(|(before, rest)| !before.ends_with(char::is_alphabetic) && rest.contains(','))
    {
        Some((before, _)) => format!("{before}data:{HIDDEN}"),
        None => word.to_owned(),
    }
}

fn hide_logins(word: &str) -> String {
    let mut parts = word.split("://");
    let mut hidden = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        hidden += "://";
        // In `user:pass/word@host` the part before `@` is a login, but in `host/image@sha256:...` it is not.
        let is_login = |login: &str| !login.contains('/') || login.split('/').next().is_some_and(|it| it.contains(':'));
        match part.rsplit_once('@').filter(|(login, _)| is_login(login)) {
            Some((_, rest)) => hidden.extend([HIDDEN, "@", rest]),
            None => hidden += part,
        }
    }
    hidden
}

/// A token is 6 lower-case letters or digits, a dot and 16 more. The first part is public.
fn hide_tokens(word: &str) -> String {
    let is_token_char = |c: &char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let mut hidden = String::with_capacity(word.len());
    let mut follows_id = false;
    for (index, part) in word.split('.').enumerate() {
        if index > 0 {
            hidden.push('.');
        }
        if follows_id && part.chars().take_while(is_token_char).count() == 16 {
            hidden.extend([HIDDEN, &part[16..]]);
        } else {
            hidden += part;
        }
        follows_id = part.chars().rev().take_while(is_token_char).count() >= 6;
    }
    hidden
}

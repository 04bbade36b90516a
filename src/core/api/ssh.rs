//! SSH public keys.

use base64::{Engine, engine::general_purpose::STANDARD};

/// Checks one `authorized_keys` line, options and comment included. An error does not repeat the line.
pub fn public_key(line: &str) -> Result<String, String> {
    let line = line.trim();
    if line.contains("PRIVATE KEY") {
        return Err("is a private key; replace that key pair, and give the line in the new .pub file".to_owned());
    }
    if line.contains(|c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}')) {
        return Err("is more than one line; give each key on its own, with no line break".to_owned());
    }
    let words: Vec<_> = line.split_ascii_whitespace().collect();
    if line.starts_with('#') || !words.windows(2).any(|pair| is_key(pair[0], pair[1])) {
        return Err("is not a whole SSH public key; give the line in the .pub file, as in ssh-ed25519 AAAA...".into());
    }
    Ok(line.to_owned())
}

/// Checks a part of an `authorized_keys` file, and returns its keys without the comment lines and the empty ones.
pub fn public_keys(text: &str) -> Result<String, String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    // The first line of a private key says what it is, but text may come before it.
    let (private, others): (Vec<_>, Vec<_>) = lines.partition(|line| line.contains("PRIVATE KEY"));
    Ok(private.into_iter().chain(others).map(public_key).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// A key is a series of length-prefixed strings, of which the first repeats its type.
fn is_key(key_type: &str, encoded: &str) -> bool {
    let Ok(blob) = STANDARD.decode(encoded) else { return false };
    let mut rest = blob.as_slice();
    let mut strings = Vec::new();
    while let Some((length, tail)) = rest.split_first_chunk() {
        let Some((string, tail)) = tail.split_at_checked(u32::from_be_bytes(*length) as usize) else { return false };
        strings.push(string);
        rest = tail;
    }
    rest.is_empty() && strings.len() >= 2 && strings[0] == key_type.as_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g";

    #[test]
    fn takes_keys_with_options_and_comments() {
        for line in [KEY.to_owned(), format!("{KEY} zoë's $(laptop)"), format!("command=\"echo a b\",no-pty {KEY}")] {
            assert_eq!(public_key(&format!("{line}\r\n")), Ok(line));
        }
    }

    #[test]
    fn an_item_may_have_several_keys_and_comments() {
        assert_eq!(public_keys(&format!("# ops\r\n{KEY} a\n\n{KEY} b\n")), Ok(format!("{KEY} a\n{KEY} b")));
        assert_eq!(public_keys("# nobody yet"), Ok(String::new()));
        assert!(public_keys(&format!("{KEY}\nssh-rsa")).unwrap_err().contains("not a whole"));
    }

    #[test]
    fn refuses_what_sshd_would_ignore() {
        let cases = [
            (KEY[..KEY.len() - 4].to_owned(), "not a whole"),
            (KEY.replace("ssh-ed25519", "ssh-rsa"), "not a whole"),
            (format!("# {KEY}"), "not a whole"),
            (format!("{KEY}\n{KEY}"), "more than one line"),
            ("-----BEGIN OPENSSH PRIVATE KEY-----".to_owned(), "private key"),
        ];
        for (line, complaint) in cases {
            assert!(public_key(&line).unwrap_err().contains(complaint), "{line}");
        }
    }
}

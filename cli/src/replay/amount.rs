//! Costs as logs and spreadsheets write them.

/// What may part the thousands of a number.
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// A whole number. The common format writes `-` for no bytes, some JSON writes `12.0` or `1.2e1`
/// for 12, and a spreadsheet writes `1,200` or `12,00`.
pub fn amount(text: &[u8], has_decimal_comma: bool) -> Option<u64> {
    let text = str::from_utf8(text).ok()?.trim();
    if let Ok(plain) = text.parse() {
        return Some(plain);
    }
    if text == "-" {
        return Some(0);
    }
    if text.contains(['e', 'E']) {
        return text.replace(',', ".").parse::<f64>().ok()?.to_string().parse().ok();
    }
    let whole = match text.rsplit_once(['.', ',']) {
        // Three zeros may as well be a thousand.
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|it| it == b'0') => whole,
        _ => text,
    };
    let Some(mark) = whole.chars().find(|c| GROUP_MARKS.contains(c)) else {
        return whole.parse().ok();
    };
    let groups: Vec<_> = whole.split(mark).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let may_be_decimal = whole == text
        && groups.len() == 2
        && (mark == '.' || mark == ',' && has_decimal_comma && groups[1] == "000");
    if is_grouped && !may_be_decimal { groups.concat().parse().ok() } else { None }
}

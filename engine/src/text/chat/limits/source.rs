//! Refuses the chains that the library parses and compiles by unbounded recursion.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::over_limit;

/// Python's own recursion limit stops Jinja sooner.
const MOST_OPERATORS: usize = 500;
const MOST_ELIFS: usize = 1000;
/// The compiler works out constant expressions with no fuel, and a list times a number can be of
/// any size. It does not look into a condition, so this makes each product wait for the checks.
const TIMES_ONE: &str = "(1 if 1)*";

/// The source to compile in place of `source`.
pub(super) fn checked(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let mut changed = String::new();
    let mut copied = 0;
    let mut operators = 0;
    let mut elifs = 0;
    let mut starts_argument = false;
    // The parser reports what cannot be read, and reads no further either.
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        match token {
            Token::VariableStart | Token::BlockStart => operators = 0,
            Token::Ident("elif") => elifs += 1,
            Token::Mul if !starts_argument => {
                let end = span.end_offset as usize;
                changed.extend([&source[copied..end], TIMES_ONE]);
                copied = end;
            }
            _ => {}
        }
        operators += usize::from(is_operator(&token));
        starts_argument = matches!(token, Token::ParenOpen | Token::Comma);
        for (count, most, what) in [
            (operators, MOST_OPERATORS, "operators in one tag"),
            (elifs, MOST_ELIFS, "`elif` tags"),
        ] {
            if count > most {
                let line = span.start_line;
                return Err(over_limit(format!("it has over {most} {what}, at line {line}")));
            }
        }
    }
    Ok(changed + &source[copied..])
}

fn is_operator(token: &Token<'_>) -> bool {
    use Token::*;
    match token {
        Ident(word) => ["and", "or", "not", "if", "in", "is"].contains(word),
        Plus | Minus | Mul | Div | FloorDiv | Pow | Mod | Tilde | Dot | Pipe => true,
        Eq | Ne | Gt | Gte | Lt | Lte | BracketOpen | ParenOpen => true,
        _ => false,
    }
}

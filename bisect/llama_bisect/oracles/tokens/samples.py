"""The texts that the audit's corpus is made from."""

ENGLISH = (
    "The kettle boiled before anyone noticed.",
    "Hello, world! How are you today?",
    'She said, "Bring two lamps (or three); it gets dark."',
    "First line\nSecond line\n\nA new paragraph.\n",
    " A leading space, and a trailing one ",
    "Two spaces.  Then more.",
    "Well-known e-mail addresses look like name@example.org.",
    "“Curly quotes” — and an ellipsis… cost €5 or £4.",
    "See https://example.org/a_b?c=1&d=%20#e for details.",
)
SCRIPTS = (
    "Tôi học tiếng Việt nhiều năm và việc này rất hợp với điều tôi thích.",
    "Größere Brücken führen über die Straße.",
    "L'été dernier, nous sommes allés à la forêt près du cœur de l'île.",
    "¿Cuántos niños comieron piña? ¡Ocho!",
    "Łódź płynie przez źródło, a český člun také může.",
    "İstanbul'da ılık bir gün için şapka aldım.",
    "Вчера ёж нашёл жёлтый лист. Їжак іде додому.",
    "Ο δρόμος είναι ήσυχος το βράδυ. ΟΔΟΣ",
    "القطار يصل صَبَاحًا في الساعة ٨، أليس كذلك؟",
    "من کتاب\u200cها را می\u200cخوانم.",
    "הַסֵּפֶר נמצא על השולחן.",
    "बच्चे क्षेत्र में फ़ुटबॉल खेल रहे हैं।",
    "আজ আকাশ খুব পরিষ্কার।",
    "இன்று மழை பெய்கிறது.",
    "ఈ రోజు ఎండగా ఉంది. ಇಂದು ಮಳೆ. ഇന്ന് മഴയാണ്.",
    "วันนี้น้ำในคลองใสมาก ມື້ນີ້ຝົນຕົກ",
    "ថ្ងៃនេះមេឃស្រឡះ ဒီနေ့ မိုးရွာတယ် དེ་རིང་ཆར་པ།",
    "今天的火车晚点了十分钟，我们在車站等候。",
    "きょうは図書館でガイドブックを読みました。",
    "오늘은 도서관에서 책을 읽었습니다.",
    "Այսօր անձրև է գալիս։ დღეს წვიმს. ዛሬ ዝናብ አለ።",
    "Ọjọ́ dára lónìí. ᎣᏏᏲ ᐃᓄᒃᑎᑐᑦ ⵜⴰⴼⵓⴽⵜ",
)
CODE = (
    "def area(r):\n    return 3.14 * r ** 2\n",
    "for (int i = 0; i < n; ++i) {\n\tsum += a[i];\n}\n",
    '{"key": [1, 2.5e-3, null], "path": "C:\\\\tmp"}',
    "<ul>\n  <li>one &amp; two</li>\n</ul>",
    "# Title\n\n- item\n- `code`\n\n| a | b |\n|---|---|\n",
    "snake_case camelCase HTTPServer __init__ x->y a::b $HOME ~/bin ^C",
    "a\r\nb\r\n\r\nc \n \n  d",
)
NUMBERS = (
    "1,234,567.89",
    "2031-04-09T17:05:00Z",
    "v1.2.10",
    "0x7fFF",
    "-40°C",
    "½ ² ③ Ⅷ",
    "１２３４",
    "٣٤٥٦ १२३४",
)
CONTRACTIONS = (
    "I'm sure it's fine",
    "we'll, they've, you're, he'd, can't",
    "it’s the dogs’ o'clock",
    "'tis 'Sam' ''s",
)
EMOJI = (
    "🙂",
    "👍🏽",
    "👩\u200d👩\u200d👧",
    "🇳🇿🇰🇪",
    "❤\ufe0f",
    "7\ufe0f\u20e3",
    "🏳\ufe0f\u200d🌈",
    "🫠🪿",
)
MARKS_AND_FORMS = (
    *(
        "e\u0301",
        "\u0301",
        "a\u0323\u0302",
        "a\u0302\u0323",
        "o" + "\u0308" * 5,
        "\u093e",
        "\u20dd",
    ),
    *"\u212b\u2126ﬁẞſİıǅςＡｶ㍿™©±→∑│█·«¬\u2581Ġ𝐀𠀀\uf900々ー",
    "\u1112\u1161\u11ab",
)
SPACES_AND_CONTROLS = tuple(
    map(
        chr,
        (
            *range(0x21),
            *range(0x7F, 0xA1),
            *range(0x2000, 0x2010),
            *range(0x2028, 0x2030),
            *(0xAD, 0x1680, 0x180E, 0x205F, 0x2060, 0x2066, 0x3000, 0xFE0F, 0xFEFF, 0xFFFD, 0xFFFF),
            *(
                0x378,
                0xE000,
                0xEE00,
                0xF8FF,
                0xE0041,
                0xF0000,
                0x10FFFF,
            ),  # unassigned, private, tag
        ),
    )
)
NEAR_MISSES = (
    *(
        "<s>",
        "</s>",
        "<s",
        "< s>",
        "<S>",
        "<unk>",
        "[CLS]",
        "[cls]",
        "[MASK]",
        "<mask>",
        "<0x41>",
        "##ing",
    ),
    *(
        "<|endoftext|>",
        "<|endoftext|",
        "<|im_start|>",
        "<||>",
        "<|plamo:|>",
        "<|plamo:a b|>",
        "<|plamo:aaaa|>",
    ),
)
NOT_UTF8 = (
    b"\xe6\xad",
    b"a\xffb",
    b"\x80",
    b"\xc0\xaf",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"caf\xe9",
)
